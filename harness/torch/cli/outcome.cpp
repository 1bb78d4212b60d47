#include <lockstep/check.hpp>

#include "harness/core/report/terminal.hpp"
#include "harness/torch/cli/judging.hpp"
#include "harness/torch/run/check.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/ranks.hpp"

namespace lockstep {

Outcome check(const std::string& name, const std::vector<std::string>& flags) {
  CaseResult found{.name = name};
  try {
    Determinism::prepare_process();
    std::vector<std::string> arguments{"check", name};
    arguments.insert(arguments.end(), flags.begin(), flags.end());
    const std::optional<Command> command = parse_command(arguments);
    if (!command || cases_of(*command).size() != 1) throw UsageError("name one case, as scenario/mode");
    const Ranks ranks(command->options);
    const Console console(*command);
    write_page(*command, console, judge_all(*command, console, [&](const CaseResult& one) { found = one; }));
  } catch (const std::exception& error) {
    found = {.name = name, .reason = message_of(error)};
  }
  found.replay.clear();  // this program may have no command line
  const Finding finding = found.finding.value_or(Finding{.step = -1});
  return {.passed = passes(counted(found)),
          .verdict = std::string(name_of(found.verdict)),
          .resolution = found.resolution.value_or(0),
          .cause = std::string(found.finding ? id_of(finding.cause) : ""),
          .step = finding.step,
          .tensor = finding.tensor,
          .message = inert(as_text(found))};
}

}  // namespace lockstep
