#include "harness/torch/cli/verbs.hpp"

#include <fmt/format.h>

#include "bench/history_writer.hpp"
#include "bench/throughput.hpp"
#include "harness/core/report/json.hpp"
#include "harness/core/report/terminal.hpp"
#include "harness/core/system/wording.hpp"
#include "harness/torch/cli/judging.hpp"
#include "harness/torch/cli/reports.hpp"
#include "harness/torch/run/ranks.hpp"
#include "harness/torch/run/recording.hpp"
#include "harness/torch/run/selection.hpp"
#include "harness/torch/upgrade/timing.hpp"

namespace lockstep {
namespace {

int record(const Command& command, const Console& console, const Progress& progress) {
  const std::vector<Case> cases = cases_of(command);
  if (cases.size() > 1) {
    throw UsageError(fmt::format("'{}' selects {} cases; record takes one, such as {}", command.patterns.front(),
                                 cases.size(), cases.front().name));
  }
  const Case& chosen = cases.front();
  if (const SkipReason reason = chosen.skip_reason()) {
    const Result skipped{.cases = {{.name = chosen.name, .verdict = Verdict::Skipped, .reason = *reason}}};
    console.print(as_text(skipped.cases.front()));
    return exit_status(skipped);
  }
  if (command.time_in_turns) {
    serve_turns(chosen);
    return 0;
  }
  TraceWriter trace(command.out, command.overwrite);
  record_case(chosen, trace, progress);
  if (command.time) {  // as the first release's `upgrade` asks
    Case alone = chosen;
    alone.options.follow.clear();
    time_alone(alone, [&](const Repetition& rate) {
      trace.header.env.set("samples_per_second", fmt::to_string(Spread::of({rate(), rate(), rate()}).median));
    });
    trace.save_header();
  }
  console.print(fmt::format("{}: {} in {}\n", chosen.name, so_many(trace.header.steps, "step"), command.out));
  return 0;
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

}  // namespace lockstep
