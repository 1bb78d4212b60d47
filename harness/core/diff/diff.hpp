#pragma once

#include "harness/core/diff/side.hpp"
#include "harness/core/sources/compare.hpp"

namespace lockstep {

struct DiffOptions {
  CompareOptions compare;
  Progress starting;                    ///< hears of each run of a training
  std::optional<std::int64_t> steps;    ///< without it, the script's own
  std::int64_t until = 0;               ///< both sides go on to so many steps
  std::optional<std::int64_t> timeout;  ///< the seconds that a run may go without a step
  std::optional<std::int64_t> seed;
  bool timed = false;
  bool judges_logic = true;
  bool looks_ahead = false;  ///< for a second training
  std::optional<double> max_resolution;
  std::set<Omission> allowed;
};

/// Holds one training to another, and reruns each as often as the checks need. A training that fails gives the
/// verdict `error`. The result's environment has the `reference_torch` too, and the words for the speed-ups that the
/// reference would have used, had they not been switched off.
CaseResult diff_trainings(const Side& reference, const Side& candidate, const DiffOptions& options);

}  // namespace lockstep
