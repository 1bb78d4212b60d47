// Times two trainings against each other.
#pragma once

#include "harness/core/diff/runner.hpp"
#include "harness/core/diff/unwatched.hpp"

namespace lockstep {

struct Race {
  std::vector<TimedPair> runs;  ///< as far as they had to go
  // The seconds of the same steps on each side.
  std::vector<double> reference;
  std::vector<double> candidate;

  [[nodiscard]] std::vector<double> speedups() const;
};

struct RaceOptions {
  std::int64_t steps = 0;   ///< at least so many
  std::int64_t judged = 1;  ///< as in Runner::time
  bool in_turns = false;    ///< both sides can stay alive and wait
  /// Whether the reference goes first, for each pair of runs that must go one after the other.
  std::vector<bool> orders{true, false};
};

/// In turns, each side first takes its steps unbroken. Then they take a few more alternately, which cancels any drift
/// of the machine, until the speed-up is known well enough or a budget is spent.
Race race(Runner& runner, const Side& reference, const Side& candidate, const RaceOptions& options);

}  // namespace lockstep
