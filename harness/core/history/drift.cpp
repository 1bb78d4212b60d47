// Fits a line that is flat and then falls to the logarithms of the rates, and holds it against the levels.

#include "harness/core/history/drift.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

constexpr std::size_t kLongestWindow = 200;
constexpr std::size_t kFewestFalling = 14;
constexpr double kLeastDecline = 0.1;
/// So large a fall from one level to the next is one commit's doing and no part of a drift.
constexpr double kPlainStep = 0.25;
/// The slope over its standard error, where the residuals may correlate.
constexpr double kLeastCertainty = 6;
/// What a change costs the levels, and the bend the line, in twice the log-likelihood.
constexpr double kPenaltyOfALine = 8;

struct Point {
  double run;
  double log;
  double level;
};

struct Line {
  double bend = 0;
  double height = 0;
  double slope = 0;
  double spread = 0;  ///< the sum of squares of the runs since the bend, about their mean
  double squares = 0;

  [[nodiscard]] double since(const Point& point) const { return std::max(0.0, point.run - bend); }
  [[nodiscard]] double residual(const Point& point) const { return point.log - height - (slope * since(point)); }
};

Line fit(std::span<const Point> points, double bend) {
  Line line{.bend = bend};
  const auto count = static_cast<double>(points.size());
  double middle = 0;
  for (const Point& point : points) {
    middle += line.since(point) / count;
    line.height += point.log / count;
  }
  for (const Point& point : points) {
    line.spread += std::pow(line.since(point) - middle, 2);
    line.slope += (line.since(point) - middle) * point.log;
  }
  line.slope /= line.spread;
  line.height -= line.slope * middle;
  for (const Point& point : points) line.squares += std::pow(line.residual(point), 2);
  return line;
}

double certainty(const Line& line, std::span<const Point> points) {
  double lagged = 0;
  for (std::size_t i = 1; i < points.size(); ++i) lagged += line.residual(points[i]) * line.residual(points[i - 1]);
  const double correlation = std::max(0.0, lagged / line.squares);
  const double variance = line.squares / static_cast<double>(points.size()) * (1 + correlation) / (1 - correlation);
  return -line.slope * std::sqrt(line.spread / variance);
}

bool beats_the_levels(const Line& line, std::span<const Point> points) {
  double squares = 0;
  double changes = 0;
  for (std::size_t i = 0; i < points.size(); ++i) {
    squares += std::pow(points[i].log - points[i].level, 2);
    if (i > 0 && points[i].level != points[i - 1].level) changes += 1;
  }
  return static_cast<double>(points.size()) * std::log(line.squares / squares) < kPenaltyOfALine * (changes - 1);
}

std::optional<Drift> drift_in(std::span<const Point> points) {
  const auto is_step = [](const Point& one, const Point& next) { return one.level - next.level > kPlainStep; };
  if (points.size() <= kFewestFalling || std::ranges::adjacent_find(points, is_step) != points.end())
    return std::nullopt;
  Line best = fit(points, points.front().run);
  for (const Point& bend : points.first(points.size() - kFewestFalling)) {
    if (const Line line = fit(points, bend.run); line.squares < best.squares) best = line;
  }
  const double ratio = std::exp(best.slope * best.since(points.back()));
  if (ratio > 1 - kLeastDecline || certainty(best, points) < kLeastCertainty || !beats_the_levels(best, points))
    return std::nullopt;
  return Drift{.begin = static_cast<std::size_t>(best.bend) + 1, .ratio = ratio};
}

}  // namespace

std::optional<Drift> find_drift(std::span<const double> rates, const Levels& found, std::size_t begin,
                                std::size_t end) {
  begin = std::max(begin, end - std::min(end, kLongestWindow));
  std::vector<Point> points;
  std::vector<std::size_t> starts;  // a drift may follow a step, so each level may be the first
  for (const Level& level : found.levels) {
    if (level.end > begin && level.begin < end) starts.push_back(points.size());
    for (std::size_t run = std::max(level.begin, begin); run < std::min(level.end, end); ++run) {
      if (!found.outliers[run])
        points.push_back({static_cast<double>(run), std::log(rates[run]), std::log(level.rate)});
    }
  }
  for (const std::size_t start : starts) {
    if (const std::optional<Drift> drift = drift_in(std::span(points).subspan(start))) return drift;
  }
  return std::nullopt;
}

}  // namespace lockstep
