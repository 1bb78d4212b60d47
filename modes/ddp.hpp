#pragma once

#include <cstdint>
#include <memory>

#include "harness/torch/distributed/group.hpp"
#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// The `ddp` mode, after DistributedDataParallel.
struct Ddp {
  std::int64_t bucket_bytes = std::int64_t{25} * 1024 * 1024;
  std::unique_ptr<Group::Reducer> reducer;
  /// What the wrapper does between its forward pass and the backward pass.
  Stage<void(const at::Tensor& loss)> arm;
};

void install_ddp(Loop& loop);

}  // namespace lockstep
