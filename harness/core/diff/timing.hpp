#pragma once

#include "harness/core/diff/runner.hpp"
#include "harness/core/report/result.hpp"

namespace lockstep {

/// Times both trainings unwatched, and adds their speed to a result. `recorded` is the candidate's trace.
void add_speed(Runner& runner, const Side& reference, const Side& candidate, const Trace& recorded, CaseResult& result);

}  // namespace lockstep
