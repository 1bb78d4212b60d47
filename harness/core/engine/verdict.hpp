#pragma once

#include "harness/core/report/result.hpp"
#include "harness/core/trace/setup.hpp"

namespace lockstep {

/// The one place where checks become a verdict, whatever their sources were.
CaseResult joint_verdict(std::vector<Judgement> checks, const Setup& setup, std::int64_t steps);

}  // namespace lockstep
