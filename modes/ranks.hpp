// What the modes with one process a rank share.
#pragma once

#include "harness/torch/distributed/group.hpp"
#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// The ranks that differ from this one only along that axis of the training's mesh.
const Group& group_along(const TrainingConfig& config, Axis axis);
/// Those that split the batch with it. The mesh must have an axis that does.
const Group& data_group(const TrainingConfig& config);

/// All start from rank 0's weights. Ranks that split the batch each take their shard of it, and get the buffers of the
/// first among them before each step. A second call does nothing.
void install_ranks(Loop& loop);

/// For a mode that holds only a part of the model, and says so in `Loop::place`: evaluates and saves a whole one.
void export_by_gathering(Loop& loop);

/// The norm of a whole gradient, from those of the ranks' parts.
at::Tensor joint_norm(const at::Tensor& own, const Group& group);

}  // namespace lockstep
