// What the verbs that give verdicts share.
#pragma once

#include "harness/core/report/result.hpp"
#include "harness/torch/cli/console.hpp"
#include "harness/torch/run/case.hpp"

namespace lockstep {

/// The cases that the command names. Throws UsageError.
std::vector<Case> cases_of(const Command& command);

/// Shows each case as it is settled, and then writes every file that the command names but the page.
Result judge_all(const Command& command, const Console& console, const std::function<void(const CaseResult&)>& show);

void write_page(const Command& command, const Console& console, const Result& result);

}  // namespace lockstep
