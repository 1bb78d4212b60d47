#include "harness/core/history/printers.hpp"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "harness/core/system/shell.hpp"
#include "harness/core/trace/json_text.hpp"

namespace lockstep {
namespace {

constexpr std::array kSoftware{std::tuple{"libtorch", "LibTorch", &TimedRun::libtorch},
                               std::tuple{"driver", "The driver", &TimedRun::driver}};

bool differ(const std::string& before, const std::string& after) {
  return before != after && !before.empty() && !after.empty();
}

}  // namespace

std::string iso_time(double seconds) { return fmt::format("{:%FT%TZ}", fmt::gmtime(std::llround(seconds))); }

std::string describe(const Trend& trend, const Change& change) {
  const TimedRun& before = trend.series.runs[change.run - 1];
  const TimedRun& after = trend.series.runs[change.run];
  std::string text = fmt::format("{:.1f}% {} since {:.10}, ", 100 * std::abs(change.ratio - 1),
                                 change.ratio < 1 ? "slower" : "faster", iso_time(after.time));
  text += before.commit == after.commit ? fmt::format("within the commit {}.", after.commit)
                                        : fmt::format("in the commits {}..{}.", before.commit, after.commit);
  for (const auto& [column, name, field] : kSoftware) {
    if (differ(before.*field, after.*field))
      text += fmt::format(" {} went from {} to {}.", name, before.*field, after.*field);
  }
  return change.accepted.empty() ? text : text + " Accepted: " + change.accepted;
}

std::string as_text(const std::vector<Trend>& trends, const std::string& file) {
  std::string text;
  std::size_t runs = 0;
  std::size_t changes = 0;
  std::size_t alarms = 0;
  for (const Trend& trend : trends) {
    const Series& series = trend.series;
    runs += series.runs.size();
    changes += trend.changes.size();
    alarms += std::ranges::count_if(trend.changes, &Change::alarms);
    if (trend.changes.empty() && !trend.suspect) continue;
    text += fmt::format("{} on {}\n", series.name, series.machine);
    for (const Change& change : trend.changes)
      text += fmt::format("  {}{}\n", change.alarms ? "SLOWDOWN: " : "", describe(trend, change));
    if (trend.suspect) {
      text += fmt::format("  The last run was {:.1f}% slower. It takes three to tell that from a busy runner.\n",
                          100 * (1 - *trend.suspect));
    }
    if (trend.alarms()) {
      text += fmt::format("  If it is meant: {}\n", own_command({"history", file, "--accept", series.name, "REASON"}));
    }
    text += "\n";
  }
  return text + fmt::format("series: {}, runs: {}, changes: {}, unaccepted slowdowns in the last {} runs: {}\n",
                            trends.size(), runs, changes, kRecentRuns, alarms);
}

std::string as_json(const std::vector<Trend>& trends) {
  using Json = nlohmann::ordered_json;
  Json changes = Json::array();
  Json suspects = Json::array();
  for (const Trend& trend : trends) {
    const Series& series = trend.series;
    for (const Change& change : trend.changes) {
      const TimedRun& before = series.runs[change.run - 1];
      const TimedRun& after = series.runs[change.run];
      Json entry{{"name", series.name},
                 {"machine", series.machine},
                 {"commit", after.commit},
                 {"ratio", change.ratio},
                 {"time", iso_time(after.time)},
                 {"previous_commit", before.commit},
                 {"runs_since", series.runs.size() - change.run},
                 {"alarms", change.alarms}};
      for (const auto& [column, name, field] : kSoftware) {
        if (differ(before.*field, after.*field)) entry[column] = {{"from", before.*field}, {"to", after.*field}};
      }
      if (!change.accepted.empty()) entry["accepted"] = change.accepted;
      changes.push_back(entry);
    }
    if (trend.suspect)
      suspects.push_back({{"name", series.name}, {"machine", series.machine}, {"ratio", *trend.suspect}});
  }
  return text_of({{"version", 1}, {"series", trends.size()}, {"changes", changes}, {"suspects", suspects}});
}

}  // namespace lockstep
