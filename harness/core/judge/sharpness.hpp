#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "harness/core/judge/margins.hpp"

namespace lockstep {

/// The smallest relative error that a check would have caught in one tensor.
struct Sharpness {
  double of_scale = 0;        ///< at its worst step, against its norm or, if they are larger, the terms of its sums
  double of_norm = INFINITY;  ///< at its best step, against its own norm
  bool in_fp8 = false;

  /// Adds a step in which it would have caught this share of `scale`.
  void add(double caught, double scale, double norm) {
    of_scale = std::max(of_scale, caught);
    if (norm > 0) of_norm = std::min(of_norm, caught * scale / norm);
  }

  /// Adds the steps of another.
  void add(const Sharpness& other) {
    of_scale = std::max(of_scale, other.of_scale);
    of_norm = std::min(of_norm, other.of_norm);
    in_fp8 = in_fp8 || other.in_fp8;
  }

  /// Whether so little is left of its terms at every step that a share of its own norm means nothing.
  [[nodiscard]] bool cancels() const { return of_norm > tolerance::kCoarse && of_scale <= tolerance::kCoarse; }
  [[nodiscard]] double resolution() const { return cancels() ? of_scale : std::max(of_scale, of_norm); }
  /// The lower, the sharper.
  [[nodiscard]] std::pair<double, double> rank() const {
    return {cancels() ? tolerance::kCoarse : resolution(), of_scale};
  }
};

}  // namespace lockstep
