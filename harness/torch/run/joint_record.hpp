#pragma once

#include "harness/torch/distributed/group.hpp"

namespace lockstep {

/// On rank 0, one record of the whole job from each rank's own; on the others, nothing. Rows are joined and losses
/// added. Any state of another rank that is not rank 0's, bit for bit, appears under a replica/ key.
Tensors joint_record(const Group& group, const Tensors& own);

}  // namespace lockstep
