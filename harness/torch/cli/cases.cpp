#include "harness/torch/cli/cases.hpp"

#include <algorithm>

#include "bench/bench.hpp"
#include "harness/core/system/shell.hpp"
#include "harness/torch/audit/audit.hpp"
#include "harness/torch/run/check.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/selection.hpp"
#include "harness/torch/upgrade/upgrade.hpp"

namespace lockstep {
namespace {

CaseResult replay(const std::string& file) {
  const Determinism determinism;
  const Judgement check = replay_call(file);
  return {.name = file,
          .verdict = check.verdict,
          .finding = check.finding,
          .reason = check.reason,
          .replay = own_command({"replay", file}),
          .checks = {check}};
}

CaseResult selftest(const Case& chosen, const Progress& progress) {
  CaseResult result = check_case(chosen, progress);
  result.expectation = expectation_of(*chosen.fault, result);
  // No one will ask for the inputs of a planted defect.
  if (result.expectation->met && result.finding) std::remove(std::exchange(result.finding->saved, "").c_str());
  return result;
}

void upgrade(const Command& command, const Progress& progress, const AddCase& add) {
  const std::vector<Case> cases = cases_of(command);
  const Installation from = Installation::program("--from", command.from);
  const Installation to = Installation::program("--to", command.to);
  for (const Case& chosen : cases) add(check_upgrade(chosen, from, to, progress));
}

void judge(const Command& command, const Progress& progress, const AddCase& add) {
  if (command.verb == "replay") return add(replay(command.patterns.front()));
  if (command.verb == "upgrade") return upgrade(command, progress, add);
  const std::vector<Case> cases = cases_of(command);
  if (command.verb == "bench") return bench_cases(cases, command.scaling, progress, add);
  for (const Case& chosen : cases)
    add(command.verb == "selftest" ? selftest(chosen, progress) : check_case(chosen, progress));
}

}  // namespace

std::vector<Case> cases_of(const Command& command) {
  std::vector<Case> cases = command.verb == "selftest"
                                ? select_faults(command.patterns, command.options)
                                : select_cases(command.patterns, command.options,
                                               command.verb == "check" ? References::Refused : References::Allowed);
  for (const std::string& glob : command.required) {
    if (std::ranges::none_of(cases, [&](const Case& chosen) { return selects(glob, chosen.name); })) {
      throw UsageError("--require '" + glob + "' matches none of the selected cases");
    }
  }
  return cases;
}

JudgeCases judge_of(const Command& command) {
  return [&command](const Progress& progress, const AddCase& add) { judge(command, progress, add); };
}

}  // namespace lockstep
