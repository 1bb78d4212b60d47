#pragma once

#include "harness/torch/train/loop.hpp"
#include "modes/flat_shards.hpp"

namespace lockstep {

/// The `sharded-optimizer` mode, after ZeRO. The trainable weights lie end to end in one buffer, of which each rank
/// updates a slice. Its optimizer holds the shard of each parameter that falls in that slice, which may be empty.
struct ShardedOptimizer {
  std::optional<FlatShards> layout;
  at::Tensor weights;    ///< the whole buffer, padded to a multiple of the ranks
  at::Tensor gradients;  ///< this rank's slice, summed over all ranks

  /// The length of the whole gradient, from that of this rank's slice.
  Stage<at::Tensor(const at::Tensor& own)> global_norm;
  /// Updates the slice, before all are gathered.
  Stage<void()> update_slice;
};

}  // namespace lockstep
