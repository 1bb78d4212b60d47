#pragma once

#include <cmath>
#include <cstddef>
#include <optional>

#include "harness/core/trace/record.hpp"

namespace lockstep {

/// Sums over the finite elements of a reference tensor r and a candidate c. Gaps of several tensors add up.
struct Gap {
  double reference_squares = 0;   ///< Σ r²
  double candidate_squares = 0;   ///< Σ c²
  double difference_squares = 0;  ///< Σ (c − r)²
  double along = 0;               ///< Σ (c − r) r
  double origin_squares = 0;
  double rounding_squares = 0;  ///< of the difference, what the storing of the numbers alone can explain
  std::size_t elements = 0;
  std::size_t non_finite_in_reference = 0;  ///< NaNs and infinities that the other side does not have in that place
  std::size_t non_finite_in_candidate = 0;
  std::size_t nan_on_both_sides = 0;

  [[nodiscard]] double reference() const { return std::sqrt(reference_squares); }
  [[nodiscard]] double candidate() const { return std::sqrt(candidate_squares); }
  [[nodiscard]] double distance() const { return std::sqrt(difference_squares); }

  /// The distance over the reference's length, or over the candidate's if the reference is zero.
  [[nodiscard]] double relative() const;

  /// Candidate over reference, if one positive factor removes nearly all of the error.
  [[nodiscard]] std::optional<double> factor() const;

  Gap& operator+=(const Gap& other);
};

/// Some consecutive elements.
struct Range {
  std::size_t begin;
  std::size_t count;
};

/// One that a reduction gave, from that place on.
Gap gap_in(const std::vector<double>& numbers, std::size_t begin = 0);
inline constexpr std::size_t kNumbersInGap = 9;

/// With an `origin`, r and c are the increments from it. All shapes must be equal.
Gap measure(const Array& reference, const Array& candidate, const Array* origin = nullptr);
Gap measure(const Array& reference, const Array& candidate, const Array* origin, Range range);

}  // namespace lockstep
