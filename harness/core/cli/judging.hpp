// What the verbs that give verdicts share.
#pragma once

#include "harness/core/cli/console.hpp"
#include "harness/core/engine/source.hpp"
#include "harness/core/report/result.hpp"

namespace lockstep {

using AddCase = std::function<void(CaseResult)>;
/// Settles a command's cases, and hands each on.
using JudgeCases = std::function<void(const Progress&, const AddCase&)>;

/// Shows each case as it is settled, and then writes every file that the command names but the page.
Result judge_all(const Command& command, Console& console, Named<std::string> environment, const JudgeCases& judge,
                 const std::function<void(const CaseResult&)>& show);
void write_page(const Command& command, Console& console, const Result& result);

/// Both, with the cases and their summary printed, and the speeds in any history. Returns the exit status.
int run_judging_verb(const Command& command, Console& console, Named<std::string> environment, const JudgeCases& judge);

}  // namespace lockstep
