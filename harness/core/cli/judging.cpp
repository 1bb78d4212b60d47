#include "harness/core/cli/judging.hpp"

#include <algorithm>

#include "harness/core/cli/history_writer.hpp"
#include "harness/core/diff/timing.hpp"
#include "harness/core/engine/account.hpp"
#include "harness/core/engine/waivers.hpp"
#include "harness/core/page/page.hpp"
#include "harness/core/report/google_benchmark.hpp"
#include "harness/core/report/json.hpp"
#include "harness/core/report/junit.hpp"
#include "harness/core/report/terminal.hpp"
#include "harness/core/system/shell.hpp"

namespace lockstep {

Result judge_all(const Command& command, Console& console, Named<std::string> environment, const JudgeCases& judge,
                 const std::function<void(const CaseResult&)>& show) {
  Result result{.environment = std::move(environment)};
  const bool labels = command.verb == "bench" || command.logs_speeds();
  if (labels) {
    const std::filesystem::path place = command.verb == "diff" ? "." : checkout().value_or(".");
    result.environment.set("commit", command.commit.empty() ? commit_of(place) : command.commit);
  }
  judge([&](const std::string& doing) { console.progress(doing); },
        [&](CaseResult one) {
          if (one.verdict == Verdict::Skipped &&
              std::ranges::any_of(command.required, [&](const std::string& glob) { return selects(glob, one.name); })) {
            withdraw(one, Verdict::Error, "--require forbids skipping this case, but " + one.reason + ".");
          }
          for (const auto& [name, value] : one.environment) result.environment.set(name, value);
          if (!command.reruns()) close_account({.max_resolution = command.options.max_resolution}, one);
          note_waivers(command.options, one);
          show(one);
          result.cases.push_back(std::move(one));
        });
  if (labels)
    result.environment.set("machine", command.machine.empty() ? machine_label(result.environment) : command.machine);
  console.write(command.json, as_json(result));
  console.write(command.junit, as_junit(result));
  if (!command.exported.empty()) console.write(command.exported, as_google_benchmark(result));
  return result;
}

void write_page(const Command& command, Console& console, const Result& result) {
  if (command.html.empty()) return;
  Contents contents;
  contents.add_result(as_json(result), "this run");
  if (!command.history.empty() && std::filesystem::exists(command.history))
    contents.trends = find_trends(read_history(command.history));
  console.write(command.html, as_html(contents));
}

int run_judging_verb(const Command& command, Console& console, Named<std::string> environment,
                     const JudgeCases& judge) {
  if (command.logs_speeds()) require_usable_history(command.history);
  const Result result = judge_all(command, console, std::move(environment), judge,
                                  [&](const CaseResult& one) { console.print(as_text(one)); });
  console.print(summary_of(result));
  if (command.verb == "bench" && !result.speeds().empty()) answer_timing_request(result.speeds().front());
  if (command.logs_speeds()) log_speeds(result, command.history);
  write_page(command, console, result);
  return exit_status(result);
}

}  // namespace lockstep
