#include <algorithm>
#include <iostream>
#include <lockstep/main.hpp>

#include "bench/throughput.hpp"
#include "harness/audit/audit.hpp"
#include "harness/cli/console.hpp"
#include "harness/cli/ctest_gpus.hpp"
#include "harness/report/json.hpp"
#include "harness/report/junit.hpp"
#include "harness/report/terminal.hpp"
#include "harness/run/check.hpp"
#include "harness/run/environment.hpp"
#include "harness/run/kernel_choice.hpp"
#include "harness/run/rank_server.hpp"
#include "harness/run/ranks.hpp"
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

/// Cases that share a reference.
Named<std::vector<Case>> by_reference(const std::vector<Case>& cases) {
  Named<std::vector<Case>> groups;
  for (const Case& chosen : cases) {
    const std::string key = chosen.scenario() + " on " + chosen.job.device.str();
    const std::vector<Case>* earlier = groups.find(key);
    std::vector<Case> group = earlier != nullptr ? *earlier : std::vector<Case>();
    group.push_back(chosen);
    groups.set(key, group);
  }
  return groups;
}

CaseResult replay(const std::string& file) {
  const Determinism determinism;
  const Judgement check = replay_call(file);
  return {.name = file,
          .verdict = check.verdict,
          .finding = check.finding,
          .reason = check.reason,
          .replay = "./lockstep replay " + quoted_for_shell(file),
          .checks = {check}};
}

std::vector<Case> select(const Command& command) {
  std::vector<Case> cases = command.verb == "selftest"
                                ? select_faults(command.patterns, command.options)
                                : select_cases(command.patterns, command.options,
                                               command.verb == "bench" ? References::Allowed : References::Refused);
  for (const std::string& glob : command.required) {
    if (std::ranges::none_of(cases, [&](const Case& chosen) { return selects(glob, chosen.name); })) {
      throw UsageError("--require '" + glob + "' matches none of the selected cases");
    }
  }
  return cases;
}

int run(const Command& command) {
  const Ranks ranks(command.options);
  const Console console(command);
  if (command.verb == "list") {
    const Listing listing = list_everything(command.options);
    console.print(as_text(listing));
    console.write(command.json, as_json(listing));
    return 0;
  }

  const std::vector<Case> cases = command.verb == "replay" ? std::vector<Case>() : select(command);
  Result result{.environment = describe_environment()};
  const Progress progress = [&](const std::string& doing) { console.progress(doing); };
  const auto add = [&](CaseResult one) {
    if (one.verdict == Verdict::Skipped &&
        std::ranges::any_of(command.required, [&](const std::string& glob) { return selects(glob, one.name); })) {
      one.verdict = Verdict::Error;
      one.reason = "--require forbids skipping this case, but " + one.reason + ".";
    }
    console.print(as_text(one));
    result.cases.push_back(std::move(one));
  };
  if (command.verb == "replay") {
    add(replay(command.patterns.front()));
  } else if (command.verb == "bench") {
    for (const auto& group : by_reference(cases)) std::ranges::for_each(bench(group.second, progress), add);
  } else {
    for (const Case& chosen : cases) {
      CaseResult one = check_case(chosen, progress);
      if (command.verb == "selftest") one.expectation = expectation_of(*chosen.fault, one);
      if (command.verb == "selftest" && one.expectation->met && one.finding) {
        std::remove(std::exchange(one.finding->saved, "").c_str());  // no one will ask for a planted defect's inputs
      }
      add(std::move(one));
    }
  }
  console.print(summary_of(result));
  console.write(command.json, as_json(result));
  console.write(command.junit, as_junit(result));
  return exit_status(result);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    take_gpus_from_ctest();
    Determinism::prepare_process();
    const std::optional<World> world = World::from_environment();
    if (world && argc > 1 && std::string_view(argv[1]) == kRankArgument) {
      serve_as_rank(*world, std::chrono::seconds(kLongestTimeout), /*logged=*/true);
    }
    const std::optional<Command> command = parse_command(argc, argv);
    if (!command) return 0;
    // In a job that was given, the process of rank 0 leads, and the others serve it.
    if (world && world->rank > 0)
      serve_as_rank(*world, std::chrono::seconds(command->options.timeout), /*logged=*/false);
    return run(*command);
  } catch (const std::exception& error) {
    std::cerr << "error: " << message_of(error) << "\n";
    return kExitError;
  }
}

}  // namespace lockstep
