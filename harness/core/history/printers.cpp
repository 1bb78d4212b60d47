#include "harness/core/history/printers.hpp"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <regex>

#include "harness/core/system/shell.hpp"
#include "harness/core/trace/json_text.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array kSoftware{std::tuple{"libtorch", "LibTorch", &TimedRun::libtorch},
                               std::tuple{"driver", "The driver", &TimedRun::driver}};

bool differ(const std::string& before, const std::string& after) {
  return before != after && !before.empty() && !after.empty();
}

/// What reruns a series: `bench` for a case, and otherwise its name, which `diff` takes from the candidate's command.
std::string training_of(const Series& series) {
  const std::string& name = series.name;
  static const std::regex kCase(R"([\w-]+/[\w+-]+( --.*)?)");
  if (!series.runs.back().is_of_diff && std::regex_match(name, kCase))
    return own_command({"bench"}) + " " + name + " --no-history";
  return name.find_first_of(" /") != std::string::npos ? name : "COMMAND";
}

/// Empty if the history does not name two commits.
std::string bisect_command(const Series& series, const Change& change) {
  const auto commit_at = [&](std::size_t run) {
    const std::string& commit = series.runs[run].commit;
    return commit.ends_with("-dirty") ? commit.substr(0, commit.rfind('-')) : commit;
  };
  const std::string good = commit_at(change.run - 1);
  const std::string bad = commit_at(change.drifts_to.value_or(change.run));
  if (!differ(good, bad) || good == "unknown" || bad == "unknown") return "";
  return own_command({"bisect", "--speed", "--good", good, "--bad", bad, training_of(series)});
}

std::string describe_age(const Trend& trend) {
  const std::vector<TimedRun>& runs = trend.series.runs;
  if (trend.age == Age::Stopped) return fmt::format("Stopped: its last run was on {:.10}.", iso_time(runs.back().time));
  std::string text = fmt::format("New since {:.10}.", iso_time(runs.front().time));
  if (!trend.predecessor) return text;
  return fmt::format("{} It may continue {} on {}, at {:.0f}% of that speed.", text, trend.predecessor->name,
                     trend.predecessor->machine, 100 * trend.predecessor->ratio);
}

Json json_of(const Series& series, const Change& change) {
  const TimedRun& before = series.runs[change.run - 1];
  const TimedRun& after = series.runs[change.run];
  Json entry{{"name", series.name},
             {"machine", series.machine},
             {"commit", after.commit},
             {"ratio", change.ratio},
             {"time", iso_time(after.time)},
             {"previous_commit", before.commit},
             {"runs_since", series.runs.size() - change.run},
             {"alarms", change.alarms},
             {"kind", change.drifts_to ? "drift" : "step"}};
  for (const auto& [column, name, field] : kSoftware) {
    if (differ(before.*field, after.*field)) entry[column] = {{"from", before.*field}, {"to", after.*field}};
  }
  if (change.drifts_to) entry["last_commit"] = series.runs[*change.drifts_to].commit;
  if (change.recovers) entry["recovered"] = iso_time(series.runs[*change.recovers].time);
  if (!change.accepted.empty()) entry["accepted"] = change.accepted;
  if (const std::string bisect = bisect_command(series, change); change.alarms && !bisect.empty())
    entry["bisect"] = bisect;
  return entry;
}

Json json_of_age(const Trend& trend) {
  Json entry{{"name", trend.series.name},
             {"machine", trend.series.machine},
             {"first", iso_time(trend.series.runs.front().time)},
             {"last", iso_time(trend.series.runs.back().time)}};
  if (const auto& old = trend.predecessor)
    entry["may_continue"] = {{"name", old->name}, {"machine", old->machine}, {"ratio", old->ratio}};
  return entry;
}

}  // namespace

std::string iso_time(double seconds) { return fmt::format("{:%FT%TZ}", fmt::gmtime(std::llround(seconds))); }

std::string describe(const Trend& trend, const Change& change) {
  const TimedRun& before = trend.series.runs[change.run - 1];
  const TimedRun& after = trend.series.runs[change.drifts_to.value_or(change.run)];
  std::string text = fmt::format("{:.1f}% {}{} since {:.10}, ", 100 * std::abs(change.ratio - 1),
                                 change.ratio < 1 ? "slower" : "faster", change.drifts_to ? " by steady drift" : "",
                                 iso_time(trend.series.runs[change.run].time));
  text += before.commit == after.commit ? fmt::format("within the commit {}.", after.commit)
                                        : fmt::format("in the commits {}..{}.", before.commit, after.commit);
  for (const auto& [column, name, field] : kSoftware) {
    if (differ(before.*field, after.*field))
      text += fmt::format(" {} went from {} to {}.", name, before.*field, after.*field);
  }
  if (change.recovers)
    text += fmt::format(" It recovered on {:.10}.", iso_time(trend.series.runs[*change.recovers].time));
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
    if (trend.changes.empty() && !trend.suspect && trend.age == Age::Running) continue;
    text += fmt::format("{} on {}\n", series.name, series.machine);
    if (trend.age != Age::Running) text += fmt::format("  {}\n", describe_age(trend));
    for (const Change& change : trend.changes) {
      text += fmt::format("  {}{}\n", change.alarms ? "SLOWDOWN: " : "", describe(trend, change));
      if (const std::string bisect = bisect_command(series, change); change.alarms && !bisect.empty())
        text += fmt::format("  To find the commit: {}\n", bisect);
    }
    if (trend.suspect) {
      text += fmt::format("  The last run was {:.1f}% slower. It takes three to tell that from a busy runner.\n",
                          100 * (1 - *trend.suspect));
    }
    if (trend.alarms()) {
      text +=
          fmt::format("  If it is meant: {}\n",
                      own_command({"history", file, "--machine", series.machine, "--accept", series.name, "REASON"}));
    }
    text += "\n";
  }
  return text + fmt::format("series: {}, runs: {}, changes: {}, unaccepted slowdowns in the last {} runs: {}\n",
                            trends.size(), runs, changes, kRecentRuns, alarms);
}

std::string as_json(const std::vector<Trend>& trends) {
  Json json{{"version", 1}, {"series", trends.size()}};
  for (const char* list : {"changes", "suspects", "new", "stopped"}) json[list] = Json::array();
  for (const Trend& trend : trends) {
    const Series& series = trend.series;
    for (const Change& change : trend.changes) json["changes"].push_back(json_of(series, change));
    if (trend.suspect)
      json["suspects"].push_back({{"name", series.name}, {"machine", series.machine}, {"ratio", *trend.suspect}});
    if (trend.age != Age::Running) json[trend.age == Age::New ? "new" : "stopped"].push_back(json_of_age(trend));
  }
  return text_of(json);
}

}  // namespace lockstep
