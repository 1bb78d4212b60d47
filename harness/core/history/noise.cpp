#include "harness/core/history/noise.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace lockstep {
namespace {

/// How many runs on each side of a change are asked about it.
constexpr std::size_t kWindow = 100;
/// Twice the logarithm of the likelihood ratio that a change must reach.
constexpr double kLeastEvidence = 18;
/// No correlation explains a jump of so many deviations, however the runs scatter after it.
constexpr double kPlainJump = 12;
/// A stay at the runner's other speed becomes a change when it is less likely than this.
constexpr double kRareSpell = 5e-4;
constexpr std::size_t kLongestSpell = 30;
constexpr std::array kCorrelations{0.0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9};

struct Run {
  double log;
  double after;  ///< 1 after the change, 0 before it
};

/// Minus twice the log-likelihood of autoregressive noise about one level, and about two.
std::pair<double, double> misfits(const std::vector<Run>& runs, double correlation) {
  const double first = std::sqrt(1 - (correlation * correlation));
  double yy = 0;
  double y1 = 0;
  double ys = 0;
  double ones = 0;
  double s1 = 0;
  double ss = 0;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const auto fresh = [&](double Run::* part) {
      return i == 0 ? first * runs[0].*part : runs[i].*part - (correlation * runs[i - 1].*part);
    };
    const double y = fresh(&Run::log);
    const double step = fresh(&Run::after);
    const double one = i == 0 ? first : 1 - correlation;
    yy += y * y;
    y1 += y * one;
    ys += y * step;
    ones += one * one;
    s1 += step * one;
    ss += step * step;
  }
  const double flat = yy - (y1 * y1 / ones);
  const double stepped = flat - (std::pow(ys - (y1 * s1 / ones), 2) / (ss - (s1 * s1 / ones)));
  const auto misfit = [&](double squares) {
    return ((static_cast<double>(runs.size()) + kPriorRuns) * std::log(squares + kPriorSquares)) -
           (2 * std::log(first));
  };
  return {misfit(flat), misfit(stepped)};
}

class Merger {
 public:
  Merger(Levels& found, std::span<const double> logs, double noise) : found_(&found), logs_(logs), noise_(noise) {}

  /// Takes out the weakest change until all that are left are strong.
  void run() {
    std::vector<Level>& levels = found_->levels;
    std::vector<double> strengths{std::numeric_limits<double>::infinity()};  // of the change into each level
    for (std::size_t i = 1; i < levels.size(); ++i) strengths.push_back(strength(levels[i - 1], levels[i]));
    while (true) {
      const auto weakest = std::ranges::min_element(strengths);
      if (*weakest >= kLeastEvidence) return;
      const auto gone = static_cast<std::size_t>(weakest - strengths.begin());
      Level& kept = levels[gone - 1];
      const auto length = [](const Level& level) { return static_cast<double>(level.end - level.begin); };
      kept.rate = std::lerp(kept.rate, levels[gone].rate, length(levels[gone]) / (length(kept) + length(levels[gone])));
      kept.end = levels[gone].end;
      levels.erase(levels.begin() + static_cast<std::ptrdiff_t>(gone));
      strengths.erase(weakest);
      for (std::size_t i = std::max<std::size_t>(gone - 1, 1); i <= gone && i < levels.size(); ++i)
        strengths[i] = strength(levels[i - 1], levels[i]);
    }
  }

 private:
  double strength(const Level& old, Level& next) const {
    next.doubt = longest_likely_spell(old, next);
    if (next.end - next.begin <= next.doubt) return 0;
    return std::abs(next.rate - old.rate) > kPlainJump * noise_ ? kLeastEvidence : evidence(old, next);
  }

  /// For two levels against one, each with the correlation that suits it best.
  [[nodiscard]] double evidence(const Level& old, const Level& next) const {
    std::vector<Run> runs;
    const std::size_t end = std::min(next.end, next.begin + kWindow);
    for (std::size_t run = next.begin - std::min(next.begin - old.begin, kWindow); run < end; ++run) {
      if (!found_->outliers[run]) runs.push_back({.log = logs_[run] - old.rate, .after = run < next.begin ? 0.0 : 1.0});
    }
    if (runs.empty() || runs.front().after == runs.back().after) return 0;
    double flat = std::numeric_limits<double>::infinity();
    double stepped = flat;
    for (const double correlation : kCorrelations) {
      const auto [one_level, two_levels] = misfits(runs, correlation);
      flat = std::min(flat, one_level);
      stepped = std::min(stepped, two_levels);
    }
    return flat - stepped;
  }

  /// If the runner has been at the new speed before, and come back, a chain of two states says how long it may stay.
  [[nodiscard]] std::size_t longest_likely_spell(const Level& old, const Level& next) const {
    const auto is_there = [&](std::size_t run) {
      return std::abs(logs_[run] - next.rate) < std::abs(next.rate - old.rate) / 3;
    };
    double spells = 0;
    double there = 0;
    double elsewhere = 0;
    for (std::size_t run = next.begin - std::min(next.begin, kWindow); run < next.begin; ++run) {
      (is_there(run) ? there : elsewhere) += 1;
      if (is_there(run) && !is_there(run + 1)) spells += 1;
    }
    // The end of its only spell away from a faster speed is a recovery.
    if (spells < 2 && (there < 3 || next.rate > old.rate)) return 0;
    std::size_t length = 0;
    // A few spells tell little about how long they last, so each run that stays counts as one more that was seen to.
    for (double chance = spells / elsewhere; chance > kRareSpell && length < kLongestSpell; ++length) {
      const double stayed = there - spells + static_cast<double>(length);
      chance *= (stayed + 0.5) / (stayed + spells + 1);
    }
    return length;
  }

  Levels* found_;
  std::span<const double> logs_;
  double noise_;
};

}  // namespace

void merge_noise(Levels& found, std::span<const double> logs, double noise) { Merger(found, logs, noise).run(); }

}  // namespace lockstep
