#pragma once

#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// The `ddp-sync-bn` mode: `ddp`, with every batch norm taken over the samples of all ranks.
struct SyncBatchNorm {
  /// Each rank's share in the joint moments, from each one's count of values.
  Stage<at::Tensor(const at::Tensor& counts)> forward_shares = by_count;
  /// Likewise for the means of the incoming gradient.
  Stage<at::Tensor(const at::Tensor& counts)> backward_shares = by_count;

  static at::Tensor by_count(const at::Tensor& counts) { return counts / counts.sum(); }
};

}  // namespace lockstep
