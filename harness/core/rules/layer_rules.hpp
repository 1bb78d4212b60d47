#pragma once

#include "harness/core/judge/layer_judge.hpp"
#include "harness/core/rules/layer_tensors.hpp"

namespace lockstep {

/// Holds each tensor to the truth, within a few times the reference's own error there. docs/method.md sets the rules
/// out. The rows keep nothing of the records.
LayerRows compare_layers(const LayerStep& step, Precision format, const std::vector<UserTolerance>& tolerances);

/// Given a step in which the reference has rounded to FP8 where the candidate does, judges those rows anew that this
/// rounding reaches.
void allow_for_fp8(LayerRows& rows, const LayerStep& step, Precision format,
                   const std::vector<UserTolerance>& tolerances);

}  // namespace lockstep
