#include "harness/core/diff/stopwatch.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

constexpr std::int64_t kTimedSteps = 12;
constexpr std::size_t kFewestTimed = 3;
/// A turn has several steps if they are shorter than this. Its first, with cold caches, then does not count.
constexpr double kSecondsInTurn = 0.25;
constexpr double kMostInTurn = 25;
constexpr int kFewestTurns = 4;
/// Half the 95% interval of the median, as a share of that.
constexpr double kNarrow = 0.01;
constexpr double kLeastOfUnbroken = 0.9;
constexpr std::chrono::seconds kBudget(10);

void add_steps(const TimedPair& pair, std::size_t first, Race& race) {
  const std::vector<double> slow = pair.reference.at("ends");
  const std::vector<double> fast = pair.candidate.at("ends");
  for (std::size_t step = first; step < std::min(slow.size(), fast.size()); ++step) {
    race.reference.push_back(slow[step] - slow[step - 1]);
    race.candidate.push_back(fast[step] - fast[step - 1]);
  }
}

/// The first step has no start to count from. The second may still warm up, and is left out where it can be.
void add_steps(const TimedPair& pair, Race& race) {
  const std::size_t steps = std::min(pair.reference.at("ends").size(), pair.candidate.at("ends").size());
  add_steps(pair, steps > kFewestTimed + 1 ? 2 : 1, race);
}

bool is_narrow(const std::vector<double>& speedups) {
  const Spread spread = Spread::of(speedups);
  return 1.57 * (spread.high - spread.low) / std::sqrt(static_cast<double>(speedups.size())) <= kNarrow * spread.median;
}

/// A loader that waits for a disk or a network gets its data while the other side has the turn, and then seems faster.
bool gains_by_waiting(const std::vector<double>& in_turns, const std::vector<double>& unbroken) {
  return Spread::of(in_turns).median < kLeastOfUnbroken * Spread::of(unbroken).median;
}

Race race_in_turns(Runner& runner, const Side& reference, const Side& candidate, std::int64_t steps,
                   std::int64_t judged) {
  const std::filesystem::path fast = runner.join_timed(candidate, steps, judged, std::nullopt);
  const std::filesystem::path plain = runner.join_timed(reference, steps, judged, fast);
  const auto read = [&] { return TimedPair{runner.timing_of(reference, plain), runner.timing_of(candidate, fast)}; };
  std::int64_t last = steps - 1;
  const auto goes_on = [&](const nlohmann::json& side) {
    return std::ssize(side.at("ends")) > last && !side.contains("non_finite");
  };
  TimedPair pair = read();
  Race unbroken{.runs = {pair}};
  add_steps(pair, unbroken);
  Race race{.runs = {pair}};
  const auto began = std::chrono::steady_clock::now();
  int turns = 0;
  for (; goes_on(pair.reference) && goes_on(pair.candidate) && runner.company().is_alive(plain); ++turns) {
    if (turns >= kFewestTurns && (std::chrono::steady_clock::now() - began > kBudget || is_narrow(race.speedups())))
      break;
    const double each = std::min(Spread::of(unbroken.reference).median, Spread::of(unbroken.candidate).median);
    const auto more = static_cast<std::int64_t>(std::min(kMostInTurn, std::ceil(kSecondsInTurn / each)));
    const std::int64_t first = last + (more > 1 ? 2 : 1);
    try {
      runner.company().reach(plain, last += more);
    } catch (const std::runtime_error&) {
      break;  // what goes wrong after the steps that were asked for is no failure of those
    }
    add_steps(pair = read(), first, race);
  }
  if (turns == 0) runner.company().reach(fast, last + 1);  // if it has ended early, it may have failed
  runner.company().disband();
  const bool counts = race.candidate.size() >= kFewestTimed && !gains_by_waiting(race.reference, unbroken.reference) &&
                      !gains_by_waiting(race.candidate, unbroken.candidate);
  return counts ? race : unbroken;
}

}  // namespace

std::vector<double> Race::speedups() const {
  std::vector<double> ratios;
  std::ranges::transform(reference, candidate, std::back_inserter(ratios), std::divides());
  return ratios;
}

Race race(Runner& runner, const Side& reference, const Side& candidate, const RaceOptions& options) {
  const std::int64_t steps = std::max(kTimedSteps, options.steps);
  try {
    if (options.in_turns) return race_in_turns(runner, reference, candidate, steps, options.judged);
  } catch (const Crowded&) {  // NOLINT(bugprone-empty-catch): one after the other, then
  }
  Race race;
  for (const bool reference_first : options.orders) {
    nlohmann::json first = runner.time(reference_first ? reference : candidate, steps, options.judged);
    nlohmann::json second = runner.time(reference_first ? candidate : reference, steps, options.judged);
    if (!reference_first) first.swap(second);
    add_steps(race.runs.emplace_back(first, second), race);
  }
  return race;
}

}  // namespace lockstep
