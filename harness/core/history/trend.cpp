#include "harness/core/history/trend.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <set>

#include "harness/core/history/drift.hpp"

namespace lockstep {
namespace {

/// On a quiet machine even the layout of the code shows. No one should be called out for less than this.
constexpr double kLeastChange = 0.02;
/// Later runs may move a change by a few runs from where it was accepted.
constexpr std::size_t kLeeway = 3;
constexpr double kDay = 86'400;
/// A series has stopped when it has missed this many of its longest recent pauses.
constexpr double kMissedPauses = 2.5;

void attach_reason(Trend& trend, std::size_t run) {
  const auto distance = [run](const Change& change) {
    const std::size_t place = change.drifts_to.value_or(change.run);
    return change.ratio < 1 ? std::max(place, run) - std::min(place, run) : kLeeway + 1;
  };
  const auto nearest = std::ranges::min_element(trend.changes, {}, distance);
  if (nearest == trend.changes.end() || distance(*nearest) > kLeeway) return;
  nearest->accepted = trend.series.runs[run].accepted;
  nearest->alarms = false;
}

std::vector<Change> steps_between(const std::vector<Level>& levels) {
  std::vector<Change> changes;
  for (std::size_t i = 1; i < levels.size(); ++i) {
    const Level& level = levels[i];
    const double ratio = level.rate / levels[i - 1].rate;
    if (std::abs(ratio - 1) < kLeastChange) continue;
    const bool recent =
        level.begin + kRecentRuns + (level.doubt > kRecentRuns / 2 ? level.doubt : 0) >= levels.back().end;
    changes.push_back({.run = level.begin, .ratio = ratio, .alarms = ratio < 1 && recent});
    if (ratio < 1 && i + 1 < levels.size() && levels[i + 1].rate > std::lerp(levels[i - 1].rate, level.rate, 0.25))
      changes.back().recovers = level.end;
  }
  return changes;
}

/// A drift is looked for up to each accepted run, and up to the last. It takes the place of the steps within it.
void add_drifts(Trend& trend, const std::vector<double>& rates, const Levels& found) {
  for (std::size_t begin = 0, last = 0; last < rates.size(); ++last) {
    if (last + 1 < rates.size() && trend.series.runs[last].accepted.empty()) continue;
    if (const std::optional<Drift> drift = find_drift(rates, found, begin, last + 1)) {
      std::erase_if(trend.changes, [&](const Change& step) { return step.run >= drift->begin && step.run <= last; });
      trend.changes.insert(
          std::ranges::upper_bound(trend.changes, last, {}, &Change::run),
          {.run = drift->begin, .ratio = drift->ratio, .alarms = last + 1 == rates.size(), .drifts_to = last});
    }
    begin = last;
  }
}

Trend trend_of(Series series) {
  std::vector<double> rates;
  for (const TimedRun& run : series.runs) rates.push_back(run.rate);
  const Levels found = find_levels(rates);
  Trend trend{.series = std::move(series), .levels = found.levels, .changes = steps_between(found.levels)};
  add_drifts(trend, rates, found);
  for (std::size_t run = 0; run < rates.size(); ++run) {
    if (!trend.series.runs[run].accepted.empty()) attach_reason(trend, run);
  }
  const double last = rates.back() / found.levels.back().rate;
  if (found.ends_slow && last < 1 - kLeastChange) trend.suspect = last;
  return trend;
}

Age age_of(const std::vector<TimedRun>& runs, double earliest, const std::set<double>& times) {
  double pause = kDay;
  for (std::size_t run = runs.size() - std::min(runs.size() - 1, kRecentRuns); run < runs.size(); ++run)
    pause = std::max(pause, runs[run].time - runs[run - 1].time);
  // The others must have gone on for days, so that one row with a wrong date silences no alarm.
  const auto next = times.upper_bound(runs.back().time + (kDay / 2));
  if (next != times.end() && *times.rbegin() - *next > kDay / 2 &&
      *times.rbegin() - runs.back().time > kMissedPauses * pause)
    return Age::Stopped;
  return runs.size() <= kRecentRuns && runs.front().time - earliest > kMissedPauses * pause ? Age::New : Age::Running;
}

/// The last series to stop before it began, of those with its name or, on its machine, with the start of its name.
std::optional<Predecessor> predecessor_of(const Trend& young, const std::vector<const Trend*>& stopped) {
  const Series& own = young.series;
  const Trend* found = nullptr;
  for (const Trend* old : stopped) {
    const Series& other = old->series;
    const bool alike = other.name == own.name || (other.machine == own.machine && own.name.starts_with(other.name));
    if (!alike || other.runs.back().time > own.runs.front().time) continue;
    if (found == nullptr || other.runs.back().time > found->series.runs.back().time) found = old;
  }
  if (found == nullptr) return std::nullopt;
  return Predecessor{found->series.name, found->series.machine, young.levels.front().rate / found->levels.back().rate};
}

void tell_ages(std::vector<Trend>& trends) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  double earliest = INFINITY;
  std::set<double> times;
  for (const Trend& trend : trends) {
    earliest = std::min(earliest, trend.series.runs.front().time);
    for (const TimedRun& run : trend.series.runs) {
      if (run.time <= now.count() + kDay) times.insert(run.time);
    }
  }
  std::vector<const Trend*> stopped;
  for (Trend& trend : trends) {
    trend.age = age_of(trend.series.runs, earliest, times);
    if (trend.age != Age::Stopped) continue;
    stopped.push_back(&trend);
    trend.suspect.reset();
    for (Change& change : trend.changes) change.alarms = false;
  }
  for (Trend& trend : trends) {
    if (trend.age == Age::New) trend.predecessor = predecessor_of(trend, stopped);
  }
}

}  // namespace

bool Trend::alarms() const { return std::ranges::any_of(changes, &Change::alarms); }

std::vector<Trend> find_trends(History history) {
  std::vector<Trend> trends;
  for (Series& series : history.series) trends.push_back(trend_of(std::move(series)));
  tell_ages(trends);
  return trends;
}

}  // namespace lockstep
