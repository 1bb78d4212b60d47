// What a user may excuse, always with a reason.
#pragma once

#include "harness/core/judge/judge.hpp"
#include "harness/core/report/result.hpp"
#include "harness/torch/run/options.hpp"

namespace lockstep {

std::vector<UserTolerance> overrides_for(const std::string& name, const Options& options);

/// Adds the reasons of the tolerances that applied, and the expectation of a known failure.
void note_waivers(const Options& options, CaseResult& result);

}  // namespace lockstep
