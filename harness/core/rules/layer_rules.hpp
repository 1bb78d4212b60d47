#pragma once

#include "harness/core/judge/layer_judge.hpp"
#include "harness/core/rules/layer_tensors.hpp"

namespace lockstep {

/// Holds each tensor to the truth, within a few times the reference's own error there. docs/layers.md sets the rules
/// out. The rows keep nothing of the records.
LayerRows compare_layers(const LayerStep& step, Precision format, const std::vector<UserTolerance>& tolerances);

/// A cut can hold another quantity on each side, as when a factor has moved to the other side of a layer. Taking it
/// over then spoils the next. `doubting` is the same step from a reference that took over only the cuts near its own.
/// Returns the rows that count.
LayerRows without_other_quantities(LayerRows trusting, const LayerRows& doubting);

}  // namespace lockstep
