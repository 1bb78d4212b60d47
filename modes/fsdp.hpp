#pragma once

#include <deque>

#include "harness/torch/train/loop.hpp"
#include "modes/flat_shards.hpp"

namespace lockstep {

/// The `fsdp` mode, after FullyShardedDataParallel. Each rank holds a slice of every block's weights, with its
/// gradient and optimizer state. A block is whole only while its region computes, forward and again backward.
struct Fsdp {
  /// The parameters of one region. The root has all the others, and is whole from the start of a pass to its end.
  struct Block {
    Tensors parameters;  ///< the modules' own, as views of `whole`
    FlatShards layout;
    bool root = false;
    at::Tensor whole;      ///< it has memory only while it is `gathered`
    at::Tensor slice;      ///< this rank's
    at::Tensor gradients;  ///< of that slice, over the step's micro-batches so far
    bool gathered = false;
    bool stays = false;  ///< until the backward pass has ended
  };

  std::deque<Block> blocks;

  /// Fills `whole` with the slices of all ranks.
  Stage<void(Block&)> all_gather;
  /// Adds one micro-batch's gradient of the slice, which is already summed over the ranks that share the block.
  Stage<void(Block&, const at::Tensor& gradient)> accumulate;
  /// After the last micro-batch: sums `gradients` over the ranks that have the same slice, if the mesh has any.
  Stage<void(Block&)> all_reduce;
};

}  // namespace lockstep
