// The cheap checks, which every step of a long run gets.
#pragma once

#include "harness/core/judge/verdict.hpp"
#include "harness/core/trace/pulses.hpp"

namespace lockstep {

struct PulseFindings {
  std::optional<Finding> finding;  ///< the first with repeated noise, other inputs or another learning rate
  std::optional<Finding> non_finite;
  std::set<std::int64_t> jumps;         ///< steps at which the sides suddenly move apart, which proves nothing
  std::optional<std::int64_t> parting;  ///< the step by which the mean losses have parted, which proves nothing either
  std::vector<Unjudged> unjudged;
};

/// The steps before `first` have passed the full checks, and show how far apart correct sides are. At those in
/// `followed`, the reference took the candidate's state and random numbers.
PulseFindings judge_pulses(const Pulses& reference, const Pulses& candidate, std::int64_t first,
                           const std::set<std::int64_t>& followed);

/// Whether what a finding names changes with the weights, as a schedule does that watches the loss. `wandering` is the
/// reference with other weights.
bool follows_the_weights(const Finding& finding, const Pulses& reference, const Pulses& wandering);

}  // namespace lockstep
