#include <lockstep/check.hpp>

#include "harness/core/report/terminal.hpp"
#include "harness/torch/cli/cases.hpp"
#include "harness/torch/run/check.hpp"
#include "harness/torch/run/environment.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/ranks.hpp"

namespace lockstep {

Outcome check(const std::string& name, const std::vector<std::string>& flags) {
  CaseResult found{.name = name};
  try {
    Determinism::prepare_process();
    std::vector<std::string> arguments{"check", name};
    arguments.insert(arguments.end(), flags.begin(), flags.end());
    const std::optional<Command> command = parse_command(arguments, Verbs::All);
    if (!command) throw UsageError("name one case, as scenario/mode");
    Console console(*command);
    if (const SkipReason mistake = registry().first_mistake()) throw UsageError(*mistake);
    if (cases_of(*command).size() != 1) throw UsageError("name one case, as scenario/mode");
    const Ranks ranks(command->options);
    write_page(*command, console,
               judge_all(*command, console, describe_environment(), judge_of(*command),
                         [&](const CaseResult& one) { found = one; }));
    console.finish();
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
          .message = inert(as_text(found)),
          .working_resolution = passes(found.verdict) && found.working ? found.working->error : 0,
          .layer = finding.location ? finding.location->layer : ""};
}

}  // namespace lockstep
