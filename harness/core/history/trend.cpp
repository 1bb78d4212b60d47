#include "harness/core/history/trend.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

/// On a quiet machine even the layout of the code shows. No one should be called out for less than this.
constexpr double kLeastChange = 0.02;
/// Later runs may move a change by a few runs from where it was accepted.
constexpr std::size_t kDrift = 3;

void attach_reason(Trend& trend, std::size_t run) {
  const auto distance = [run](const Change& change) {
    return change.ratio < 1 ? std::max(change.run, run) - std::min(change.run, run) : kDrift + 1;
  };
  const auto nearest = std::ranges::min_element(trend.changes, {}, distance);
  if (nearest == trend.changes.end() || distance(*nearest) > kDrift) return;
  nearest->accepted = trend.series.runs[run].accepted;
  nearest->alarms = false;
}

Trend trend_of(Series series) {
  std::vector<double> rates;
  for (const TimedRun& run : series.runs) rates.push_back(run.rate);
  const Levels found = find_levels(rates);
  Trend trend{.series = std::move(series), .levels = found.levels};
  for (std::size_t i = 1; i < found.levels.size(); ++i) {
    const std::size_t run = found.levels[i].begin;
    const double ratio = found.levels[i].rate / found.levels[i - 1].rate;
    if (std::abs(ratio - 1) < kLeastChange) continue;
    trend.changes.push_back({.run = run, .ratio = ratio, .alarms = ratio < 1 && run + kRecentRuns >= rates.size()});
  }
  for (std::size_t run = 0; run < rates.size(); ++run) {
    if (!trend.series.runs[run].accepted.empty()) attach_reason(trend, run);
  }
  const double last = rates.back() / found.levels.back().rate;
  if (found.ends_slow && last < 1 - kLeastChange) trend.suspect = last;
  return trend;
}

}  // namespace

bool Trend::alarms() const { return std::ranges::any_of(changes, &Change::alarms); }

std::vector<Trend> find_trends(History history) {
  std::vector<Trend> trends;
  for (Series& series : history.series) trends.push_back(trend_of(std::move(series)));
  return trends;
}

}  // namespace lockstep
