#pragma once

#include "harness/core/diff/runner.hpp"
#include "harness/core/report/result.hpp"

namespace lockstep {

/// Times both trainings unwatched, and adds their speed to a result. `header` is that of the candidate's trace.
void add_speed(Runner& runner, const Side& reference, const Side& candidate, const Header& header, bool in_turns,
               CaseResult& result);

/// Lets `bench` be the command of `bisect --speed`: if a Runner asked this process for its timing, it gets this speed.
void answer_timing_request(const Speed& speed);

}  // namespace lockstep
