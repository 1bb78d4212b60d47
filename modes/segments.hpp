#pragma once

#include <set>
#include <vector>

#include "harness/torch/train/model.hpp"

namespace lockstep {

/// A forward pass, divided where it enters and leaves its outermost regions. Segment 0 is the code before the first
/// region, 1 that region, 2 the code after it, and so on. Boundary n lies between the segments n and n + 1.
struct Segments {
  /// For each parameter and buffer, the segments that use it. One that no trial used has none.
  Named<std::set<std::size_t>> users;
  /// For each boundary, whether nothing that depends on a parameter crosses it but the region's input or result.
  std::vector<bool> clean;
  bool steady = true;  ///< every trial had the same number of regions

  /// From a few trial passes, which leave the model as it was.
  static Segments of(const TrainingConfig& config, const Model& model);
};

}  // namespace lockstep
