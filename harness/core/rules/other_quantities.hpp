#pragma once

#include "harness/core/judge/layer_judge.hpp"

namespace lockstep {

/// A cut can hold another quantity on each side, as when a factor has moved to the other side of a layer. Taking it
/// over then spoils the next. `doubting` is the same step from a reference that took over only the cuts near its own.
/// Returns the rows that count.
LayerRows without_other_quantities(const LayerRows& trusting, const LayerRows& doubting);

}  // namespace lockstep
