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
constexpr std::chrono::seconds kBudget(10);

/// The first step has no start to count from. The second may still warm up, and is left out where it can be.
void add_steps(const TimedPair& pair, const std::set<std::size_t>& cold, Race& race) {
  const std::vector<double> slow = pair.reference.at("ends");
  const std::vector<double> fast = pair.candidate.at("ends");
  const std::size_t steps = std::min(slow.size(), fast.size());
  for (std::size_t step = steps > kFewestTimed + 1 ? 2 : 1; step < steps; ++step) {
    if (cold.contains(step) && steps > kFewestTimed + 1) continue;
    race.reference.push_back(slow[step] - slow[step - 1]);
    race.candidate.push_back(fast[step] - fast[step - 1]);
  }
}

bool is_narrow(const std::vector<double>& speedups) {
  const Spread spread = Spread::of(speedups);
  return 1.57 * (spread.high - spread.low) / std::sqrt(static_cast<double>(speedups.size())) <= kNarrow * spread.median;
}

/// The verdict must not depend on how long the timing went on.
nlohmann::json up_to(std::int64_t steps, nlohmann::json timing) {
  nlohmann::json& ends = timing["ends"];
  ends.erase(ends.begin() + std::min(steps, std::ssize(ends)), ends.end());
  if (timing.value("non_finite", steps) >= steps) timing.erase("non_finite");
  return timing;
}

Race race_in_turns(Runner& runner, const Side& reference, const Side& candidate, std::int64_t steps,
                   std::int64_t judged) {
  const std::filesystem::path fast = runner.join_timed(candidate, steps, judged, std::nullopt);
  const std::filesystem::path plain = runner.join_timed(reference, steps, judged, fast);
  const auto began = std::chrono::steady_clock::now();
  Race race;
  TimedPair pair;
  std::set<std::size_t> cold;
  for (std::int64_t turns = 1, last = 1;; ++turns) {
    runner.company().reach(plain, last);
    pair = {.reference = runner.timing_of(reference, plain), .candidate = runner.timing_of(candidate, fast)};
    add_steps(pair, cold, race = {});
    const auto has_ended = [&](const nlohmann::json& side) { return std::ssize(side.at("ends")) <= last; };
    const bool is_over = has_ended(pair.reference) || has_ended(pair.candidate) || !runner.company().is_alive(plain) ||
                         pair.reference.contains("non_finite") || pair.candidate.contains("non_finite");
    const bool is_enough = std::chrono::steady_clock::now() - began > kBudget ||
                           (turns > kFewestTurns && !race.reference.empty() && is_narrow(race.speedups()));
    if (has_ended(pair.candidate)) runner.company().reach(fast, last + 1);  // it may have failed
    if (last + 1 >= steps && (is_over || is_enough)) break;
    const double each = race.reference.empty() ? 0 : std::min(race.reference.back(), race.candidate.back());
    const auto more = static_cast<std::int64_t>(std::min(kMostInTurn, std::ceil(kSecondsInTurn / each)));
    if (more > 1) cold.insert(last + 1);
    last += more;
  }
  runner.company().disband();
  race.runs = {{.reference = up_to(steps, pair.reference), .candidate = up_to(steps, pair.candidate)}};
  return race;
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
    add_steps(race.runs.emplace_back(first, second), {}, race);
  }
  return race;
}

}  // namespace lockstep
