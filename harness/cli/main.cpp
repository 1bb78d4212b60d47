#include <iostream>
#include <lockstep/main.hpp>

#include "bench/throughput.hpp"
#include "harness/cli/console.hpp"
#include "harness/report/json.hpp"
#include "harness/report/terminal.hpp"
#include "harness/run/check.hpp"
#include "harness/run/environment.hpp"
#include "harness/run/selection.hpp"

namespace lockstep {
namespace {

/// Checks cases of one scenario, and times those that pass.
std::vector<CaseResult> bench(const std::vector<Case>& cases, const Progress& progress) {
  std::vector<CaseResult> results;
  std::vector<const Case*> passed;
  for (const Case& chosen : cases) {
    results.push_back(check_case(chosen, progress));
    if (passes(results.back().verdict)) passed.push_back(&chosen);
  }
  if (passed.empty()) return results;
  const auto result_of = [&](const Case* chosen) -> CaseResult& { return results[chosen - cases.data()]; };
  try {
    const std::vector<Speed> speeds = measure_throughput(passed, progress);
    for (std::size_t i = 0; i < passed.size(); ++i) result_of(passed[i]).speed = speeds[i];
  } catch (const std::exception& error) {
    for (const Case* chosen : passed) {
      result_of(chosen).verdict = Verdict::Error;
      result_of(chosen).resolution.reset();
      result_of(chosen).reason = "The check passed, but timing failed: " + message_of(error);
    }
  }
  return results;
}

Named<std::vector<Case>> by_scenario(const std::vector<Case>& cases) {
  Named<std::vector<Case>> groups;
  for (const Case& chosen : cases) {
    const std::vector<Case>* earlier = groups.find(chosen.scenario());
    std::vector<Case> group = earlier != nullptr ? *earlier : std::vector<Case>();
    group.push_back(chosen);
    groups.set(chosen.scenario(), group);
  }
  return groups;
}

int run(const Command& command) {
  const Console console(command);
  if (command.verb == "list") {
    const Listing listing = list_everything(command.options);
    console.print(as_text(listing));
    console.write(command.json, as_json(listing));
    return 0;
  }

  Result result{.environment = describe_environment()};
  const Progress progress = [&](const std::string& doing) { console.progress(doing); };
  const auto add = [&](const CaseResult& one) {
    console.print(as_text(one));
    result.cases.push_back(one);
  };
  if (command.verb == "check") {
    for (const Case& chosen : select_cases(command.patterns, command.options, References::Refused)) {
      add(check_case(chosen, progress));
    }
  } else if (command.verb == "selftest") {
    for (const Case& chosen : select_faults(command.patterns, command.options)) {
      CaseResult one = check_case(chosen, progress);
      one.expectation = expectation_of(*chosen.fault, one);
      add(one);
    }
  } else {
    for (const auto& group : by_scenario(select_cases(command.patterns, command.options, References::Allowed))) {
      for (const CaseResult& one : bench(group.second, progress)) add(one);
    }
  }
  console.print(summary_of(result));
  console.write(command.json, as_json(result));
  return exit_status(result);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::optional<Command> command = parse_command(argc, argv);
    return command ? run(*command) : 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << message_of(error) << "\n";
    return kExitError;
  }
}

}  // namespace lockstep
