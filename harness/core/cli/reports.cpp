#include "harness/core/cli/reports.hpp"

#include <fmt/format.h>

#include "harness/core/cli/console.hpp"
#include "harness/core/cli/history_writer.hpp"
#include "harness/core/history/printers.hpp"
#include "harness/core/history/store.hpp"
#include "harness/core/page/page.hpp"
#include "harness/core/page/summary.hpp"
#include "harness/core/system/files.hpp"
#include "harness/core/system/shell.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

std::vector<Trend> trends_for(const Command& command, History history) {
  if (history.series.empty()) throw UsageError(command.history + " has no runs yet; `bench` appends them");
  if (command.machine.empty()) return find_trends(std::move(history));
  std::erase_if(history.series, [&](const Series& series) {
    return series.machine != command.machine && !matches(command.machine, series.machine);
  });
  if (history.series.empty())
    throw UsageError(fmt::format("--machine '{}' matches none in {}", command.machine, command.history));
  return find_trends(std::move(history));
}

void accept_slowdowns(const Command& command) {
  const std::string& names = command.accept->cases;
  accept_in_history(command.history, command.accept->reason, [&](History history) {
    std::set<std::size_t> lines;
    for (const Trend& trend : trends_for(command, std::move(history))) {
      if (trend.series.name != names && !selects(names, trend.series.name)) continue;
      for (const Change& change : trend.changes) {
        if (change.alarms) lines.insert(trend.series.runs[change.drifts_to.value_or(change.run)].line);
      }
    }
    if (lines.empty())
      throw UsageError(fmt::format("--accept '{}' matches no series with a slowdown that is open, in its last {} runs",
                                   names, kRecentRuns));
    return lines;
  });
}

}  // namespace

void choose_report_defaults(Command& command) {
  if (command.html.empty()) command.html = "report.html";
  if (!command.patterns.empty() || !command.history.empty()) return;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(results_folder(), missing)) {
    if (entry.path().extension() == ".json") command.patterns.push_back(entry.path());
  }
  std::ranges::sort(command.patterns);
  if (fs::exists(usual_history())) command.history = usual_history();
}

int show_history(const Command& command, Console& console) {
  if (command.accept && fs::exists(command.history)) accept_slowdowns(command);
  const Contents contents{.trends = trends_for(command, read_history(command.history))};
  console.print(as_text(contents.trends, command.history));
  console.write(command.json, as_json(contents.trends));
  if (!command.html.empty()) console.write(command.html, as_html(contents));
  return std::ranges::any_of(contents.trends, &Trend::alarms) ? 1 : 0;
}

int make_report(const Command& command, Console& console) {
  if (command.patterns.empty() && command.history.empty()) {
    throw UsageError(
        fmt::format("{} holds no result and no history; name a file that --json wrote", results_folder().string()));
  }
  Contents contents;
  for (const std::string& file : command.patterns) contents.add_result(read_file(file, kLargestResult), file);
  if (!command.history.empty()) contents.trends = find_trends(read_history(command.history));
  console.write(command.html, as_html(contents));
  if (!command.markdown.empty()) console.write(command.markdown, as_markdown(contents));
  console.print(fmt::format("{}: {}\n", command.html, tally_of(contents)));
  return 0;
}

}  // namespace lockstep
