#pragma once

#include "harness/core/trace/trace.hpp"
#include "harness/torch/run/case.hpp"
#include "harness/torch/run/trial.hpp"

namespace lockstep {

/// Runs the case deterministically for its steps, and writes each.
void record_case(const Case& chosen, TraceWriter& trace, const Progress& progress);

/// Makes the loop take each step from the state and on the inputs that a trace holds. Call it before modes are
/// installed.
void follow_trace(Loop& loop, const std::string& folder);

}  // namespace lockstep
