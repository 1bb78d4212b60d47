#pragma once

#include <set>

#include "harness/core/rules/layer_tensors.hpp"

namespace lockstep {

/// Sums over elements, in which the truth is the increment.
struct Increments {
  LayerError errors;
  double spacing_squares = 0;
  double scatter = 0;  ///< the variance of `candidate_along` under random rounding
  bool moved = false;
};

Increments measure_increments(const Array* before, const Array& truth, const Array& own, const Array& candidate);

/// What became of the updates of the state that is held in 16 bits.
struct RoundedUpdates {
  std::optional<Finding> finding;
  std::set<std::string> judged;
  bool sound = false;  ///< parameters of 16 bits got their updates, with no appeal to the chance of rounding
  double lost = 0;     ///< the share of the parameters' whole update that rounded away
  std::vector<std::string> stuck;  ///< parameters that should have moved, and have the same bits
};

/// Holds them to the truth's, which began from the same state and gradients. Where `own` lacks a tensor, the
/// reference holds it in a wider format. With `lowered` it holds all so, and what `own` loses excuses nothing.
RoundedUpdates judge_rounded_updates(const Record& before, const LayerStep& step, bool lowered = false);

}  // namespace lockstep
