#pragma once

#include "harness/core/cli/judging.hpp"
#include "harness/torch/run/case.hpp"

namespace lockstep {

/// The cases that the command names. Throws UsageError.
std::vector<Case> cases_of(const Command& command);

/// Settles them, as the command's verb says.
JudgeCases judge_of(const Command& command);

}  // namespace lockstep
