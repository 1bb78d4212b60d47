#pragma once

#include "harness/torch/train/optimizer.hpp"

namespace lockstep {

/// For the `fused-optimizer` mode: one kernel call updates a whole parameter group.
std::unique_ptr<Optimizer> fused_optimizer(const Recipe& recipe, const Tensors& parameters);

}  // namespace lockstep
