#include "harness/cli/verbs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <lockstep/check.hpp>

#include "bench/logbook.hpp"
#include "bench/throughput.hpp"
#include "harness/audit/audit.hpp"
#include "harness/cli/console.hpp"
#include "harness/cli/reports.hpp"
#include "harness/page/page.hpp"
#include "harness/report/google_benchmark.hpp"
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
#include "harness/system/shell.hpp"
#include "harness/upgrade/upgrade.hpp"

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
  if (const Objection excuse = chosen.excuse()) {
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
  if (command.verb == "bench") return bench_cases(cases, command.scaling, progress, add);
  for (const Case& chosen : cases)
    add(command.verb == "selftest" ? selftest(chosen, progress) : check_case(chosen, progress));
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

}  // namespace

int run_verb(Command command) {
  const bool logs = command.verb == "bench" && !command.no_history;
  if (command.history.empty() && (logs || command.verb == "history")) command.history = usual_history();
  if (command.verb == "history") return show_history(command);
  if (command.verb == "report") return make_report(command);

  const Ranks ranks(command.options);
  const Console console(command);
  if (command.verb == "record")
    return record(command, console, [&](const std::string& doing) { console.progress(doing); });
  if (command.verb == "list") {
    const Listing listing = list_everything(command.options);
    console.print(as_text(listing));
    console.write(command.json, as_json(listing));
    return 0;
  }
  if (logs) require_usable_history(command.history);
  const Result result = judge_all(command, console, [&](const CaseResult& one) { console.print(as_text(one)); });
  console.print(summary_of(result));
  if (logs) log_speeds(result, command.history);
  write_page(command, console, result);
  return exit_status(result);
}

Outcome check(const std::string& name, const std::vector<std::string>& flags) {
  CaseResult found{.name = name};
  try {
    Determinism::prepare_process();
    std::vector<std::string> arguments{"check", name};
    arguments.insert(arguments.end(), flags.begin(), flags.end());
    const std::optional<Command> command = parse_command(arguments);
    if (!command || select(*command).size() != 1) throw UsageError("name one case, as scenario/mode");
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
