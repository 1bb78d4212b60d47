#include "harness/core/bisect/trials.hpp"

#include <fmt/format.h>

#include <cmath>

#include "harness/core/diff/stopwatch.hpp"

namespace lockstep {
namespace {

/// Less than this is no slowdown.
constexpr double kFirstBar = 0.97;
/// Rounds go on until one side of the bar has won so many more than the other. Unlike a mean, a count of rounds cannot
/// be swayed by one in which the machine was busy.
constexpr int kFirstLead = 6;
constexpr int kLead = 4;
constexpr std::size_t kMostRounds = 24;

}  // namespace

Trial try_training(const Side& good, const Side& commit, const DiffOptions& options) {
  Trial trial{.result = diff_trainings(good, commit, options)};
  trial.outcome = name_of(trial.result.verdict);
  if (passes(trial.result.verdict)) trial.mark = Mark::Good;
  if (trial.result.verdict == Verdict::Diverged) trial.mark = Mark::Bad;
  return trial;
}

Trial SpeedTrials::operator()(const Side& good, const Side& commit) {
  Runner runner({.steps = options_.steps,
                 .seed = options_.seed,
                 .timeout = options_.timeout,
                 .takes_turns = true,
                 .starting = options_.starting});
  const int needed = bar_ ? kLead : kFirstLead;
  std::vector<double> rates;
  std::vector<double> speedups;
  int lead = 0;
  try {
    while (std::abs(lead) < needed && speedups.size() < kMostRounds) {
      const Race round =
          race(runner, good, commit,
               {.steps = options_.steps.value_or(0), .in_turns = true, .orders = {speedups.size() % 2 == 1}});
      if (round.candidate.empty()) throw std::runtime_error("a training of one step cannot be timed");
      // A busy machine only ever adds time, so these are the lower quartiles.
      rates.push_back(1 / Spread::of(round.candidate).low);
      speedups.push_back(Spread::of(round.reference).low * rates.back());
      lead += speedups.back() < bar_.value_or(kFirstBar) ? 1 : -1;
    }
  } catch (const std::exception& error) {
    return {.outcome = "error", .result = {.verdict = Verdict::Error, .reason = error.what()}};
  }
  const Speed speed{
      .samples_per_second = Spread::of(rates), .speedup = Spread::of(speedups), .repetitions = std::ssize(rates)};
  const bool slower = bar_ ? lead > 0 : lead == needed;
  if (slower && !bar_) bar_ = std::sqrt(speed.speedup.median);
  return {.mark = slower ? Mark::Bad : Mark::Good,
          .outcome = fmt::format("{}, at {:.2f} times the speed ({:.2f} to {:.2f} in {} rounds)",
                                 slower ? "slower" : "not slower", speed.speedup.median, speed.speedup.low,
                                 speed.speedup.high, speed.repetitions),
          .result = {.verdict = Verdict::Skipped, .reason = "it was timed, and not judged", .speed = speed}};
}

}  // namespace lockstep
