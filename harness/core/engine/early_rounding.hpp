#pragma once

#include "harness/core/engine/context.hpp"
#include "harness/core/rules/own_loop_rules.hpp"

namespace lockstep {

/// A loop that is rerun in float64 still meets tensors that were rounded before they could be widened, such as a table
/// that it made in float32. Where a side has such tensors and the other lacks them, this reruns it with just those
/// moved by their own eps, and measures how far that moves each result of a step.
Distances early_rounding(CheckContext& context, std::int64_t index);

}  // namespace lockstep
