#pragma once

#include "harness/core/judge/layer_judge.hpp"

namespace lockstep {

/// Names the first layer that diverges, and the code to look at. The step is left at zero.
std::optional<Finding> diagnose_layers(const LayerRows& rows, Precision format);

}  // namespace lockstep
