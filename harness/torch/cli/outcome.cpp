#include <csignal>
#include <lockstep/check.hpp>

#include "harness/core/cli/program.hpp"
#include "harness/core/report/terminal.hpp"
#include "harness/torch/cli/cases.hpp"
#include "harness/torch/recorder/request.hpp"
#include "harness/torch/run/check.hpp"
#include "harness/torch/run/environment.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/ranks.hpp"

namespace lockstep {
namespace {

using JudgeOne = std::function<void(const Command&, const Console&, const Progress&, const AddCase&)>;

/// Runs a verb that judges one case, whose name is its last argument before the flags.
Outcome outcome_of(std::vector<std::string> arguments, const std::vector<std::string>& flags, const JudgeOne& judge) {
  CaseResult found{.name = arguments.back()};
  try {
    Determinism::prepare_process();
    arguments.insert(arguments.end(), flags.begin(), flags.end());
    const std::optional<Command> command = parse_command(arguments, Verbs::All);
    if (!command) throw UsageError("name one case, as scenario/mode");
    Console console(*command);
    write_page(*command, console,
               judge_all(
                   *command, console, describe_environment(),
                   [&](const Progress& progress, const AddCase& add) { judge(*command, console, progress, add); },
                   [&](const CaseResult& one) { found = one; }));
    console.finish();
  } catch (const Interrupted& interrupted) {
    std::raise(interrupted.signal);
  } catch (const std::exception& error) {
    found = {.name = found.name, .reason = message_of(error)};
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

Launch in_this_process(const std::function<void()>& training) {
  return [&training](const Job& job) {
    try {
      call_under(job.variables["LOCKSTEP_RUN"], training);
      return Finished{.status = 0};
    } catch (const std::exception& error) {
      return Finished{.status = 1, .output = message_of(error)};
    }
  };
}

Outcome diff_of(const std::string& reference, const std::string& candidate, const std::vector<std::string>& flags,
                const Named<Launch>& functions) {
  return outcome_of({"diff", reference, candidate}, flags,
                    [&](const Command& command, const Console& console, const Progress&, const AddCase& add) {
                      add(run_diff(command, console, functions));
                    });
}

}  // namespace

Outcome check(const std::string& name, const std::vector<std::string>& flags) {
  return outcome_of({"check", name}, flags,
                    [](const Command& command, const Console&, const Progress& progress, const AddCase& add) {
                      if (const SkipReason mistake = registry().first_mistake()) throw UsageError(*mistake);
                      if (cases_of(command).size() != 1) throw UsageError("name one case, as scenario/mode");
                      const Ranks ranks(command.options);
                      judge_of(command)(progress, add);
                    });
}

Outcome diff(const std::string& reference, const std::string& candidate, const std::vector<std::string>& flags) {
  return diff_of(reference, candidate, flags, {});
}

Outcome diff(const std::function<void()>& reference, const std::function<void()>& candidate,
             const std::vector<std::string>& flags) {
  return diff_of("the reference", "the candidate", flags,
                 {{"reference", in_this_process(reference)}, {"candidate", in_this_process(candidate)}});
}

}  // namespace lockstep
