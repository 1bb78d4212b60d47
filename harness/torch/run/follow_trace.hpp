#pragma once

#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// Makes the loop take each step from the state and on the inputs that a trace holds, and update with its gradients.
/// That lets a mode be its own reference, on ranks too. Call it before modes are installed.
void follow_trace(Loop& loop, const std::string& folder, const Variation& variation);

}  // namespace lockstep
