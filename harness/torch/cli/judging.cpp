#include "harness/torch/cli/judging.hpp"

#include <algorithm>

#include "bench/history_writer.hpp"
#include "harness/core/drift/compare.hpp"
#include "harness/core/page/page.hpp"
#include "harness/core/report/google_benchmark.hpp"
#include "harness/core/report/json.hpp"
#include "harness/core/report/junit.hpp"
#include "harness/core/system/shell.hpp"
#include "harness/torch/audit/audit.hpp"
#include "harness/torch/run/check.hpp"
#include "harness/torch/run/environment.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/selection.hpp"
#include "harness/torch/run/waivers.hpp"
#include "harness/torch/upgrade/upgrade.hpp"

namespace lockstep {
namespace {

using Add = std::function<void(CaseResult)>;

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

CaseResult compare(const Command& command, const Progress& progress) {
  const Trace reference(command.from);
  const Trace candidate(command.to);
  const Options& options = command.options;
  CaseResult result =
      compare_traces(reference, candidate,
                     {.strict = options.strict, .overrides = overrides_for(command.to, options), .progress = progress});
  result.name = command.to;
  result.replay = own_command({"compare", command.from, command.to}) + (options.strict ? " --strict" : "");
  return result;
}

void upgrade(const Command& command, const Progress& progress, const Add& add) {
  if (!command.script.empty()) {
    std::vector<std::string> script = command.patterns;
    script.insert(script.begin(), command.script);
    const Installation from = Installation::interpreter("--from", command.from);
    return add(check_upgrade(script, from, Installation::interpreter("--to", command.to), progress));
  }
  const std::vector<Case> cases = cases_of(command);
  const Installation from = Installation::program("--from", command.from);
  const Installation to = Installation::program("--to", command.to);
  for (const Case& chosen : cases) add(check_upgrade(chosen, from, to, progress));
}

void judge(const Command& command, const Progress& progress, const Add& add) {
  if (command.verb == "replay") return add(replay(command.patterns.front()));
  if (command.verb == "compare") return add(compare(command, progress));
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

Result judge_all(const Command& command, const Console& console, const std::function<void(const CaseResult&)>& show) {
  Result result{.environment = describe_environment()};
  if (command.verb == "bench") {
    result.environment.set("commit", command.commit.empty() ? current_commit() : command.commit);
    result.environment.set("machine", command.machine.empty() ? machine_label(result.environment) : command.machine);
  }
  judge(
      command, [&](const std::string& doing) { console.progress(doing); },
      [&](CaseResult one) {
        if (one.verdict == Verdict::Skipped &&
            std::ranges::any_of(command.required, [&](const std::string& glob) { return selects(glob, one.name); })) {
          withdraw(one, Verdict::Error, "--require forbids skipping this case, but " + one.reason + ".");
        }
        note_waivers(command.options, one);
        show(one);
        result.cases.push_back(std::move(one));
      });
  console.write(command.json, as_json(result));
  console.write(command.junit, as_junit(result));
  if (!command.exported.empty()) console.write(command.exported, as_google_benchmark(result));
  return result;
}

void write_page(const Command& command, const Console& console, const Result& result) {
  if (command.html.empty()) return;
  Contents contents;
  contents.add_result(as_json(result), "this run");
  if (!command.history.empty() && std::filesystem::exists(command.history))
    contents.trends = find_trends(read_history(command.history));
  console.write(command.html, as_html(contents));
}

}  // namespace lockstep
