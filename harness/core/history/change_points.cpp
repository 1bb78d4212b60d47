// Optimal partitioning under the biweight loss (Fearnhead and Rigaill, 2019), on the logarithms of the rates. The
// levels are confined to a fine grid, which turns it into one pass of dynamic programming.

#include "harness/core/history/change_points.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/core/history/noise.hpp"

namespace lockstep {
namespace {

/// A run counts as no further from its level than this many deviations.
constexpr double kOutlier = 3;
/// The price of a change, in squared deviations. It lies between two outliers and three, so however slow they are, a
/// new level takes three runs.
constexpr double kPenalty = 21;
constexpr std::size_t kFewestRuns = 3;
/// One or two first runs are a level of their own if their logarithms lie this far above the rest. A busy runner makes
/// a run slow, and never fast; but its two speeds may lie some way apart.
constexpr double kLeastLead = 0.25;
/// Outliers that come more often than this are a second speed of the runner, and so a part of its noise.
constexpr std::ptrdiff_t kRunsAnOutlier = 10;
constexpr double kMostCandidates = 2000;

double with_doubt(double squares, double count) {
  return std::sqrt((squares + kPriorSquares) / (count + kPriorRuns)) * (1 + (kPriorRuns / (count + 1)));
}

/// From the steps between neighbours, of which changes and outliers spoil only a few.
double noise_of_steps(const std::vector<double>& logs) {
  std::vector<double> steps;
  for (std::size_t i = 1; i < logs.size(); ++i) steps.push_back(std::abs(logs[i] - logs[i - 1]));
  if (steps.empty()) return with_doubt(0, 0);
  const auto middle = steps.begin() + (std::ssize(steps) / 2);
  std::ranges::nth_element(steps, middle);
  const double noise = *middle / 0.954;  // the median of |a − b|, for two standard normal numbers
  const auto count = static_cast<double>(steps.size());
  return with_doubt(noise * noise * count, count);
}

/// The points of the grid that lie near a run.
std::vector<double> candidates(const std::vector<double>& logs, double noise) {
  const auto [least, most] = std::ranges::minmax(logs);
  const double spacing = std::max(noise / 4, (most - least) / kMostCandidates);
  std::vector<bool> near(static_cast<std::size_t>((most - least) / spacing) + 5);
  for (const double log : logs)
    std::fill_n(near.begin() + static_cast<std::ptrdiff_t>((log - least) / spacing), 5, true);
  std::vector<double> grid;
  for (std::size_t i = 0; i < near.size(); ++i) {
    if (near[i]) grid.push_back(least + ((static_cast<double>(i) - 2) * spacing));
  }
  return grid;
}

/// The cheapest levels. Their rates are logarithms on the grid.
std::vector<Level> partition(const std::vector<double>& logs, double noise) {
  const std::vector<double> grid = candidates(logs, noise);
  std::vector<double> costs(grid.size());  // of the runs so far, if they end on that level
  std::vector<std::size_t> begins(grid.size());
  std::vector<Level> last_levels;  // of the cheapest partition up to each run
  double cheapest = 0;
  for (std::size_t run = 0; run < logs.size(); ++run) {
    for (std::size_t i = 0; i < grid.size(); ++i) {
      // An outlier just before a change costs the same on either side. The tie leaves it with the old level.
      if (cheapest + kPenalty <= costs[i] + 1e-9) {
        costs[i] = cheapest + kPenalty;
        begins[i] = run;
      }
      const double deviations = (logs[run] - grid[i]) / noise;
      costs[i] += std::min(deviations * deviations, kOutlier * kOutlier);
    }
    const auto best = static_cast<std::size_t>(std::ranges::min_element(costs) - costs.begin());
    cheapest = costs[best];
    last_levels.push_back({.begin = begins[best], .end = run + 1, .rate = grid[best]});
  }
  std::vector<Level> levels;
  for (std::size_t end = logs.size(); end > 0; end = levels.back().begin) levels.push_back(last_levels[end - 1]);
  std::ranges::reverse(levels);
  return levels;
}

/// Moves each level to the mean of its runs, and returns the noise about them. Outliers count in neither.
double settle(std::vector<Level>& levels, const std::vector<double>& logs, double noise) {
  double squares = 0;
  double freedom = 0;
  for (Level& level : levels) {
    std::vector<double> kept;
    for (std::size_t run = level.begin; run < level.end; ++run) {
      if (std::abs(logs[run] - level.rate) <= (kOutlier + 1) * noise) kept.push_back(logs[run]);
    }
    if (kept.empty()) continue;
    level.rate = std::reduce(kept.begin(), kept.end()) / static_cast<double>(kept.size());
    for (const double log : kept) squares += (log - level.rate) * (log - level.rate);
    freedom += static_cast<double>(kept.size() - 1);
  }
  return with_doubt(squares, freedom);
}

Level level_over(const std::vector<double>& logs, std::size_t begin, std::size_t end) {
  const std::span<const double> own = std::span(logs).subspan(begin, end - begin);
  return {.begin = begin, .end = end, .rate = std::reduce(own.begin(), own.end()) / static_cast<double>(own.size())};
}

std::vector<bool> outliers_of(const std::vector<Level>& levels, const std::vector<double>& logs, double noise) {
  std::vector<bool> outliers;
  for (const Level& level : levels) {
    for (std::size_t run = level.begin; run < level.end; ++run)
      outliers.push_back(std::abs(logs[run] - level.rate) > (kOutlier + 1) * noise);
  }
  if (std::ranges::count(outliers, true) > 2 + (std::ssize(logs) / kRunsAnOutlier)) outliers.assign(logs.size(), false);
  return outliers;
}

/// A slowdown that is soon undone costs two changes, which a few runs cannot pay for. Three slow runs that agree, or
/// four that need not, become a level all the same.
std::vector<Level> with_dips(const std::vector<Level>& levels, const std::vector<double>& logs, double noise) {
  std::vector<Level> split;
  for (Level level : levels) {
    for (std::size_t begin = level.begin + 1, end = 0; begin < level.end; begin = end + 1) {
      end = begin;
      while (end < level.end && logs[end] < level.rate - (kOutlier * noise)) ++end;
      if (end - begin < kFewestRuns || end == level.end) continue;
      const auto [least, most] = std::ranges::minmax(std::span(logs).subspan(begin, end - begin));
      if (end - begin == kFewestRuns && most - least > (kOutlier + 1) * noise) continue;
      split.push_back({.begin = level.begin, .end = begin, .rate = level.rate});
      split.push_back(level_over(logs, begin, end));
      level.begin = end;
    }
    split.push_back(level);
  }
  return split;
}

/// A young series may slow down before its first level has three runs.
void part_first_runs(std::vector<Level>& levels, const std::vector<double>& logs, double noise) {
  Level& first = levels.front();
  std::size_t fast = 0;
  while (fast < first.end && logs[fast] > first.rate + std::max(kLeastLead, (kOutlier + 1) * noise)) ++fast;
  if (fast == 0 || first.end - fast < kFewestRuns) return;
  first.begin = fast;
  levels.insert(levels.begin(), level_over(logs, 0, fast));
}

/// A slowdown may scatter far more than the runs before it did. Its runs then fit no level, and would all pass for
/// outliers of the old one.
void gather_scattered(std::vector<Level>& levels, const std::vector<double>& logs, double noise) {
  const auto first_of_last = [&](const Level& level, const auto& belongs) {
    std::size_t run = level.end;
    while (run > level.begin + 1 && belongs(logs[run - 1])) --run;
    return run;
  };
  const auto first_slow = [&](const Level& level) {
    return first_of_last(level, [&](double log) { return log < level.rate - (kOutlier * noise); });
  };
  for (std::size_t i = 1; i < levels.size(); ++i) {
    Level& old = levels[i - 1];
    Level& next = levels[i];
    const double fall = old.rate - next.rate;
    if (fall <= 0) continue;
    const std::size_t slow = first_slow(old);
    const auto is_near = [&](double log) { return std::abs(log - next.rate) < fall / 2; };
    next.begin = old.end = old.end - slow >= kFewestRuns ? slow : std::max(slow, first_of_last(old, is_near));
  }
  const std::size_t slow = first_slow(levels.back());
  if (logs.size() - slow < kFewestRuns) return;
  levels.back().end = slow;
  levels.push_back(level_over(logs, slow, logs.size()));
}

}  // namespace

Levels find_levels(std::span<const double> rates) {
  if (rates.empty()) return {};
  std::vector<double> logs(rates.size());
  std::ranges::transform(rates, logs.begin(), [](double rate) { return std::log(rate); });
  Levels found;
  double noise = noise_of_steps(logs);
  // The first round gives a better measure of the noise than the steps do.
  for (int round = 0; round < 2; ++round) {
    found.levels = partition(logs, noise);
    noise = settle(found.levels, logs, noise);
  }
  gather_scattered(found.levels, logs, noise);
  part_first_runs(found.levels, logs, noise);
  found.levels = with_dips(found.levels, logs, noise);
  found.outliers = outliers_of(found.levels, logs, noise);
  merge_noise(found, logs, noise);
  found.ends_slow = logs.back() < found.levels.back().rate - (kOutlier * noise);
  for (Level& level : found.levels) level.rate = std::exp(level.rate);
  return found;
}

}  // namespace lockstep
