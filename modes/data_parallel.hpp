#pragma once

#include <vector>

#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// The `data-parallel` mode, after torch.nn.DataParallel: each step copies the model to the replicas, which take a
/// shard each, all at once, and adds their gradients to the model's.
struct DataParallel {
  std::vector<Model> replicas;

  Stage<Model(std::int64_t replica)> replicate;
  /// In the order of the replicas, so that the sum repeats bit for bit.
  Stage<void()> reduce;
  /// The first replica's buffers become the model's.
  Stage<void()> keep_buffers;
};

}  // namespace lockstep
