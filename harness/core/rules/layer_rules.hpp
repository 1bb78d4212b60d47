#pragma once

#include "harness/core/judge/layer_judge.hpp"
#include "harness/core/rules/layer_tensors.hpp"

namespace lockstep {

/// Holds each tensor to the truth, within a few times the reference's own error there. docs/layers.md sets the rules
/// out. The rows keep nothing of the records.
LayerRows compare_layers(const LayerStep& step, Precision format, const std::vector<UserTolerance>& tolerances);

}  // namespace lockstep
