// The one pass over a step's data, on all cores.
#pragma once

#include <unordered_map>

#include "harness/core/judge/gap.hpp"

namespace lockstep {

/// The same state or step from two traces.
struct Sides {
  Record reference;
  Record candidate;
};

/// How one parameter moved on the two sides, each from its own value before.
struct Movement {
  Gap whole;   ///< of the increments
  Gap excess;  ///< the same, over the elements whose error rounding, drift, gradient and moments do not explain
  double gradient_gap_squares = 0;  ///< the sum over the gradient's elements, each error relative to that element
};

struct StepStatistics {
  std::unordered_map<std::string, Gap> gaps;  ///< of each tensor that both sides have in one shape
  std::unordered_map<std::string, Movement> updates;
};

/// `storage` is the finest format that counts for the parameters; each may be stored in a coarser one.
StepStatistics measure_step(const Sides& before, const Sides& after, Precision storage);

/// The error between the increments of one tensor, if both sides have it before and after in one shape.
std::optional<Gap> increments(const std::string& key, const Sides& before, const Sides& after);

}  // namespace lockstep
