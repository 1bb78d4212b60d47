#pragma once

#include "harness/core/diff/runner.hpp"
#include "harness/core/report/result.hpp"

namespace lockstep {

/// Times both trainings unwatched, and adds their speed to a result. `header` is that of the candidate's trace.
void add_speed(Runner& runner, const Side& reference, const Side& candidate, const Header& header, CaseResult& result);

/// Runs a training unwatched, for at least `steps`. A busy machine only ever adds time, so this is the lower quartile.
double seconds_of_a_step(Runner& runner, const Side& side, std::int64_t steps);

/// Lets `bench` be the command of `bisect --speed`: if a Runner asked this process for its timing, it gets this speed.
void answer_timing_request(const Speed& speed);

}  // namespace lockstep
