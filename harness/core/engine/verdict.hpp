#pragma once

#include "harness/core/engine/context.hpp"
#include "harness/core/report/result.hpp"

namespace lockstep {

/// The one place where checks become a verdict, whatever their sources were.
CaseResult joint_verdict(std::vector<Judgement> checks, const CheckContext& context, std::int64_t steps);

}  // namespace lockstep
