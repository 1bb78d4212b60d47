#pragma once

#include "harness/torch/distributed/group.hpp"
#include "harness/torch/train/training.hpp"

namespace lockstep {

/// On rank 0, one record of the whole training from each rank's own, joined as the training places them. On the other
/// ranks, nothing.
Tensors gather(const Group& group, const Tensors& own, const Training& training);

}  // namespace lockstep
