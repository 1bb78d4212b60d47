#pragma once

#include "harness/torch/distributed/group.hpp"
#include "harness/torch/train/training.hpp"

namespace lockstep {

/// On rank 0, one record of the whole training from each rank's own, joined axis by axis as the training places them.
/// On the other ranks, nothing.
Tensors gather(const Group& job, const Mesh& mesh, Tensors own, const Training& training);

}  // namespace lockstep
