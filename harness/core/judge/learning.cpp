#include "harness/core/judge/learning.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "harness/core/judge/margins.hpp"

namespace lockstep {
namespace {

namespace bounds = tolerance::learning;

using Values = std::vector<double>;

double mean(const Values& values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

double standard_error(const Values& values) {
  const double centre = mean(values);
  double squares = 0;
  for (const double value : values) squares += (value - centre) * (value - centre);
  const auto count = static_cast<double>(values.size());
  return count > 1 ? std::sqrt(squares / (count - 1) / count) : 0;
}

double median(Values values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

Values last_quarter(const Values& curve) { return {curve.end() - ((std::ssize(curve) + 3) / 4), curve.end()}; }

/// A run that blew up is worse than any that did not.
double final_loss(const Values& curve) {
  const double loss = mean(last_quarter(curve));
  return std::isfinite(loss) ? loss : std::numeric_limits<double>::infinity();
}

/// Wilcoxon's signed-rank test, exactly: the chance of ranks so high on the positive side, if each sign were a coin.
double chance_of(Values lags) {
  std::erase(lags, 0);
  std::ranges::sort(lags, {}, [](double lag) { return std::abs(lag); });
  Values chances{1};
  std::size_t observed = 0;
  for (std::size_t rank = 1; rank <= lags.size(); ++rank) {
    observed += lags[rank - 1] > 0 ? rank : 0;
    chances.resize(chances.size() + rank);
    for (std::size_t sum = chances.size(); sum-- > 0;)
      chances[sum] = (chances[sum] + (sum >= rank ? chances[sum - rank] : 0)) / 2;
  }
  return std::reduce(chances.begin() + static_cast<std::ptrdiff_t>(observed), chances.end());
}

/// How far the reference's loss falls when it learns: on its best run, less what the batches alone could explain.
double progress_of(const std::vector<Curves>& runs) {
  double best = 0;
  for (const Curves& run : runs) {
    const Values late = last_quarter(run.reference);
    const double scatter = standard_error(late) * std::sqrt(static_cast<double>(late.size()));
    const double fall = run.reference.front() - final_loss(run.reference);
    if (fall > bounds::kScatterMargin * scatter) best = std::max(best, fall);
  }
  return best;
}

}  // namespace

Learning judge_learning(std::vector<Curves> runs) {
  const double progress = progress_of(runs);
  const auto side = [&](Values Curves::* which) {
    Learning::Side found;
    Values finals;
    for (const Curves& run : runs) {
      finals.push_back(final_loss(run.*which));
      found.stalls += progress > 0 && run.reference.front() - finals.back() >= bounds::kStall * progress ? 0 : 1;
    }
    found.final_loss = median(finals);
    return found;
  };
  Learning result{
      .candidate = side(&Curves::candidate), .reference = side(&Curves::reference), .control = side(&Curves::control)};

  Values lags;
  for (const Curves& run : runs) {
    // To end above the start is to have learned nothing, by however much.
    const auto capped = [&](const Values& curve) { return std::min(final_loss(curve), run.reference.front()); };
    lags.push_back(
        progress > 0 ? (capped(run.candidate) - ((capped(run.reference) + capped(run.control)) / 2)) / progress : 0);
  }
  result.p_value = chance_of(lags);
  const double lag = mean(lags);
  const double margin = 2 * standard_error(lags);
  const std::string how_far = fmt::format("{:.1f}% ± {:.1f}% of the reference's progress", 100 * lag, 100 * margin);

  if (result.p_value <= bounds::kSignificance && lag > bounds::kNegligible) {
    result.answer = Learning::Answer::Worse;
    result.explanation = fmt::format("The mode learns worse: it lags by {} (p = {:.1g}).", how_far, result.p_value);
  } else if (progress == 0) {
    result.answer = Learning::Answer::UnstableReference;
    result.explanation =
        "The reference itself did not learn on any seed. Run more --learning-steps, or lower its learning rate.";
  } else if (result.reference.stalls + result.control.stalls > 0) {
    result.answer = Learning::Answer::UnstableReference;
    result.explanation =
        "The reference itself stalls on some seeds, so one stalled run says nothing against the mode. Run more "
        "--learning-steps, lower the learning rate, or warm it up.";
  } else if (runs.size() >= bounds::kFewestSeeds && result.candidate.stalls == 0 && lag + margin < bounds::kSame) {
    result.answer = Learning::Answer::Same;
    result.explanation = fmt::format("The mode learns the same: it lags by {}.", how_far);
  } else {
    result.explanation = fmt::format("The mode lags by {}, which settles nothing. Use more --seeds.", how_far);
  }
  result.runs = std::move(runs);
  return result;
}

}  // namespace lockstep
