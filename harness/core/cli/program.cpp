#include "harness/core/cli/program.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <iostream>

#include "harness/core/calls/calls.hpp"
#include "harness/core/cli/bisecting.hpp"
#include "harness/core/cli/judging.hpp"
#include "harness/core/cli/outputs.hpp"
#include "harness/core/cli/reports.hpp"
#include "harness/core/diff/switches.hpp"
#include "harness/core/engine/waivers.hpp"
#include "harness/core/sources/compare.hpp"
#include "harness/core/system/credentials.hpp"
#include "harness/core/system/job.hpp"
#include "harness/core/system/shell.hpp"
#include "harness/core/upgrade/script.hpp"

namespace lockstep {
namespace {

CompareOptions options_for(const std::string& name, const Command& command, const Progress& progress) {
  return {.strict = command.options.strict, .tolerances = tolerances_for(name, command.options), .progress = progress};
}

CaseResult compare(const Command& command, const Progress& progress) {
  if (std::error_code missing; std::filesystem::equivalent(command.from, command.to, missing)) {
    throw UsageError(fmt::format(
        "{} and {} are the same folder, and a trace always agrees with itself; name the plain run's and the fast run's",
        command.from, command.to));
  }
  CaseResult result = compare_traces(command.from, command.to, options_for(command.to, command, progress));
  result.name = command.to;
  result.replay = own_command({"compare", command.from, command.to}) + (command.options.strict ? " --strict" : "");
  return result;
}

CaseResult upgrade_script(const Command& command, const Progress& progress) {
  std::vector<std::string> script = command.patterns;
  script.insert(script.begin(), command.script);
  const Installation from = Installation::interpreter("--from", command.from);
  return check_upgrade(script, from, Installation::interpreter("--to", command.to),
                       {.compare = options_for(command.script, command, progress),
                        .starting = progress,
                        .steps = command.steps_given ? std::optional(command.options.steps) : std::nullopt,
                        .until = command.until.value_or(0),
                        .timeout = command.timeout,
                        .seed = command.seed,
                        .looks_ahead = true,
                        .max_resolution = command.options.max_resolution,
                        .allowed = command.options.allowed});
}

CaseResult run_calls(const Command& command) {
  const std::string name = command.name.empty() ? command.to : command.name;
  CaseResult result = diff_calls({.channel = command.channel,
                                  .room = command.calls,
                                  .timed = !command.no_speed,
                                  .tolerances = tolerances_for(name, command.options),
                                  .demands = {command.options.max_resolution, command.options.allowed}});
  result.name = name;
  if (result.speed) result.speed->series = name;
  return result;
}

int run_verb(const Program& program, const Command& command, Console& console) {
  if (command.needs_libtorch()) return program.run_other_verb(command, console);
  if (command.verb == "history") return show_history(command, console);
  if (command.verb == "bisect") return run_bisect(command, console);
  if (command.verb == "report") return make_report(command, console);
  if (command.verb == "diff") {
    return run_judging_verb(command, console, describe_machine(), [&](const Progress&, const AddCase& add) {
      add(command.calls.empty() ? run_diff(command, console) : run_calls(command));
    });
  }
  return run_judging_verb(
      command, console, program.describe_environment(), [&](const Progress& progress, const AddCase& add) {
        add(command.verb == "compare" ? compare(command, progress) : upgrade_script(command, progress));
      });
}

/// Otherwise the next file or socket would take a closed one's number, and get the report.
void hold_standard_descriptors() {
  for (int descriptor = 0; descriptor < 3; ++descriptor) {
    if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

}  // namespace

CaseResult run_diff(const Command& command, const Console& console, const Named<Launch>& functions) {
  const auto side = [&](const std::string& role, const std::string& text) {
    const std::string label = "the " + role;
    if (const Launch* function = functions.find(role)) return Side{label, *function, /*is_command=*/false};
    if (std::ranges::count(command.functions, role) > 0)
      return Side{label, in_caller(command.channel, role), /*is_command=*/false};
    return Side{label, in_shell(text)};
  };
  const bool alone = command.to.empty();
  const std::string fast = alone ? command.from : command.to;
  const std::string name = without_credentials(command.name.empty() ? fast : command.name);
  const DiffOptions options{
      .compare = options_for(name, command, [&](const std::string& doing) { console.progress(doing); }),
      .starting = [&](const std::string& run) { console.announce(run); },
      .steps = command.options.steps,
      .until = command.last_step(),
      .timeout = command.timeout,
      .seed = command.seed,
      .timed = !command.no_speed,
      .judges_logic = !command.no_logic,
      .looks_ahead = !command.steps_given,
      .max_resolution = command.options.max_resolution,
      .allowed = command.options.allowed};
  CaseResult result = alone ? diff_with_itself(side("candidate", fast), options)
                            : diff_trainings(side("reference", command.from), side("candidate", fast), options);
  result.name = name;
  if (result.speed) result.speed->series = name;
  if (!command.functions.empty() || !functions.empty()) return result;
  result.replay = alone ? own_command({"diff", without_credentials(fast)})
                        : own_command({"diff", without_credentials(command.from), without_credentials(fast)});
  if (command.steps_given) result.replay += fmt::format(" --steps {}", command.options.steps);
  if (command.until) result.replay += fmt::format(" --until {}", *command.until);
  if (command.seed) result.replay += fmt::format(" --seed {}", *command.seed);
  if (command.options.strict) result.replay += " --strict";
  if (command.no_logic) result.replay += " --no-logic";
  return result;
}

int run_program(const Program& program, const std::vector<std::string>& arguments) {
  try {
    hold_standard_descriptors();
    discard_earlier_results(arguments);
    const std::optional<Command> command = parse_command(arguments, program.run_other_verb ? Verbs::All : Verbs::Core);
    if (!command) return 0;
    Console console(*command);
    const int status = run_verb(program, *command, console);
    console.finish();
    return status;
  } catch (const Interrupted& interrupted) {
    std::raise(interrupted.signal);
    return kExitError;
  } catch (const std::exception& error) {
    std::cerr << "error: " << inert(without_credentials(program.message_of(error))) << "\n";
    return kExitError;
  }
}

}  // namespace lockstep
