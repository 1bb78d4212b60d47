// What a user may waive, always with a reason.
#pragma once

#include "harness/core/engine/options.hpp"
#include "harness/core/judge/judge.hpp"
#include "harness/core/report/result.hpp"

namespace lockstep {

std::vector<UserTolerance> tolerances_for(const std::string& name, const Options& options);

/// Lists the tolerances that applied, and the expectation of a known failure.
void note_waivers(const Options& options, CaseResult& result);

}  // namespace lockstep
