#pragma once

#include "harness/core/engine/source.hpp"
#include "harness/core/trace/writer.hpp"
#include "harness/torch/run/case.hpp"

namespace lockstep {

/// Runs the case deterministically and writes its steps, but leaves the trace open. With `all_runs` it adds all that a
/// check would run of the mode. A reference that follows such a trace adds all that a check would run of itself.
void record_case(const Case& chosen, const Run& run, bool all_runs, TraceWriter& trace, const Progress& progress);

/// Whether this mode, following itself, can take a run.
bool can_follow_itself(const TrainingConfig& config, const Run& run);

}  // namespace lockstep
