#include "harness/cli/verbs.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "bench/throughput.hpp"
#include "harness/audit/audit.hpp"
#include "harness/cli/console.hpp"
#include "harness/report/json.hpp"
#include "harness/report/junit.hpp"
#include "harness/report/terminal.hpp"
#include "harness/run/check.hpp"
#include "harness/run/environment.hpp"
#include "harness/run/kernel_choice.hpp"
#include "harness/run/ranks.hpp"
#include "harness/run/recording.hpp"
#include "harness/run/selection.hpp"
#include "harness/run/waivers.hpp"
#include "harness/stored/compare.hpp"
#include "harness/upgrade/upgrade.hpp"

namespace lockstep {
namespace {

using Add = std::function<void(CaseResult)>;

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
                                               command.verb == "check" ? References::Refused : References::Allowed);
  for (const std::string& glob : command.required) {
    if (std::ranges::none_of(cases, [&](const Case& chosen) { return selects(glob, chosen.name); })) {
      throw UsageError("--require '" + glob + "' matches none of the selected cases");
    }
  }
  return cases;
}

CaseResult selftest(const Case& chosen, const Progress& progress) {
  CaseResult result = check_case(chosen, progress);
  result.expectation = expectation_of(*chosen.fault, result);
  // No one will ask for the inputs of a planted defect.
  if (result.expectation->met && result.finding) std::remove(std::exchange(result.finding->saved, "").c_str());
  return result;
}

CaseResult compare(const Command& command, const Progress& progress) {
  const Trace reference(command.from);
  const Trace candidate(command.to);
  const Options& options = command.options;
  CaseResult result =
      compare_traces(reference, candidate,
                     {.strict = options.strict, .overrides = overrides_for(command.to, options), .progress = progress});
  result.name = command.to;
  result.replay = fmt::format("./lockstep compare {} {}{}", quoted_for_shell(command.from),
                              quoted_for_shell(command.to), options.strict ? " --strict" : "");
  return result;
}

void upgrade(const Command& command, const Progress& progress, const Add& add) {
  if (!command.script.empty()) {
    std::vector<std::string> script = command.patterns;
    script.insert(script.begin(), command.script);
    const Installation from = Installation::interpreter("--from", command.from);
    return add(check_upgrade(script, from, Installation::interpreter("--to", command.to), progress));
  }
  const std::vector<Case> cases = select(command);
  const Installation from = Installation::program("--from", command.from);
  const Installation to = Installation::program("--to", command.to);
  for (const Case& chosen : cases) add(check_upgrade(chosen, from, to, progress));
}

int record(const Command& command, const Console& console, const Progress& progress) {
  const std::vector<Case> cases = select(command);
  if (cases.size() > 1) {
    throw UsageError(fmt::format("'{}' selects {} cases; record takes one, such as {}", command.patterns.front(),
                                 cases.size(), cases.front().name));
  }
  const Case& chosen = cases.front();
  if (const Objection excuse = chosen.objection ? chosen.objection : chosen.lack) {
    const Result skipped{.cases = {{.name = chosen.name, .verdict = Verdict::Skipped, .reason = *excuse}}};
    console.print(as_text(skipped.cases.front()));
    return exit_status(skipped);
  }
  TraceWriter trace(command.out, command.overwrite);
  record_case(chosen, trace, progress);
  if (command.time) {
    Case alone = chosen;
    alone.options.follow.clear();
    trace.header.env.set("samples_per_second", fmt::to_string(measure_rate(alone)));
    trace.save_header();
  }
  console.print(fmt::format("{}: {} steps in {}\n", chosen.name, trace.header.steps, command.out));
  return 0;
}

void judge(const Command& command, const Progress& progress, const Add& add) {
  if (command.verb == "replay") return add(replay(command.patterns.front()));
  if (command.verb == "compare") return add(compare(command, progress));
  if (command.verb == "upgrade") return upgrade(command, progress, add);
  const std::vector<Case> cases = select(command);
  if (command.verb == "bench") {
    for (const auto& group : by_reference(cases)) std::ranges::for_each(bench(group.second, progress), add);
    return;
  }
  for (const Case& chosen : cases)
    add(command.verb == "selftest" ? selftest(chosen, progress) : check_case(chosen, progress));
}

}  // namespace

int run_verb(const Command& command) {
  const Ranks ranks(command.options);
  const Console console(command);
  const Progress progress = [&](const std::string& doing) { console.progress(doing); };
  if (command.verb == "record") return record(command, console, progress);
  if (command.verb == "list") {
    const Listing listing = list_everything(command.options);
    console.print(as_text(listing));
    console.write(command.json, as_json(listing));
    return 0;
  }

  Result result{.environment = describe_environment()};
  judge(command, progress, [&](CaseResult one) {
    if (one.verdict == Verdict::Skipped &&
        std::ranges::any_of(command.required, [&](const std::string& glob) { return selects(glob, one.name); })) {
      one.verdict = Verdict::Error;
      one.reason = "--require forbids skipping this case, but " + one.reason + ".";
    }
    note_waivers(command.options, one);
    console.print(as_text(one));
    result.cases.push_back(std::move(one));
  });
  console.print(summary_of(result));
  console.write(command.json, as_json(result));
  console.write(command.junit, as_junit(result));
  return exit_status(result);
}

}  // namespace lockstep
