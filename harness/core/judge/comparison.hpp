#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "harness/core/judge/gap.hpp"
#include "harness/core/trace/key.hpp"
#include "harness/core/trace/precision.hpp"

namespace lockstep {

enum class Standing : std::uint8_t {
  Identical,
  Agrees,
  Unjudged,      ///< too noisy to say
  Invalid,       ///< NaN on both sides, or too large to measure
  Inconclusive,  ///< further apart than rounding should leave them, but drift or a flipped decision could explain it
  // The rest diverge.
  Differs,
  OnlyInReference,  ///< of a gradient, also zeros against values
  OnlyInCandidate,
  Reshaped,
  NonFinite,
};

/// How one tensor of the candidate stands to the reference's.
struct Comparison {
  std::string key;
  Kind kind;
  Standing standing = Standing::Identical;
  Gap gap;               ///< for state, measured from the state before the step
  double relative = 0;   ///< the distance, on the scale on which the tensor is judged
  double allowance = 0;  ///< on the same scale
  bool resized = false;  ///< the step gave it another shape, so it has no increment

  [[nodiscard]] bool diverges() const { return standing >= Standing::Differs; }
};

/// By kind, then in forward order; gradients in backward order.
using Comparisons = std::vector<Comparison>;

/// Holds every tensor to one relative allowance. Integers must be equal.
Comparisons compare_states(const Record& reference, const Record& candidate, double allowance);

/// The same for the states that two sides built for themselves.
Comparisons compare_initial_states(const Record& reference, const Record& candidate, Precision storage);

/// Holds each `replica/RANK/KEY` of the record to its KEY, bit for bit.
Comparisons compare_replicas(const Record& record, bool with_statistics);

}  // namespace lockstep
