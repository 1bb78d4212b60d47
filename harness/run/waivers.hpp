// What a user may excuse, always with a reason.
#pragma once

#include "harness/judge/judge.hpp"
#include "harness/report/result.hpp"
#include "harness/run/options.hpp"

namespace lockstep {

std::vector<Override> overrides_for(const std::string& name, const Options& options);

/// Adds the reasons of the tolerances that applied, and the expectation of a known failure.
void note_waivers(const Options& options, CaseResult& result);

}  // namespace lockstep
