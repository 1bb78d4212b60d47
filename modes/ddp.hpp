#pragma once

#include <cstdint>
#include <memory>

#include "harness/torch/distributed/group.hpp"
#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// What every mode with one process a rank does: each takes its shard of the batch, starts from rank 0's weights, and
/// gets rank 0's buffers before each step.
void install_ranks(Loop& loop);

/// This rank's part of a step's samples.
at::Tensor shard_of(const at::Tensor& samples, const Group& group);

/// The `ddp` mode, after DistributedDataParallel.
struct Ddp {
  std::int64_t bucket_bytes = std::int64_t{25} * 1024 * 1024;
  std::unique_ptr<Group::Reducer> reducer;
  /// What the wrapper does at the end of its forward pass.
  Stage<void(const at::Tensor& loss)> arm;
};

void install_ddp(Loop& loop);

/// For a mode that shards its state, and says so in `Loop::place`.
void unshard_by_placement(Loop& loop);

}  // namespace lockstep
