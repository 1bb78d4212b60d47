#pragma once

#include <string>
#include <vector>

#include "harness/core/judge/layer_error.hpp"
#include "harness/core/trace/key.hpp"

namespace lockstep {

/// One step with cuts. The reference has followed the candidate twice.
struct LayerStep {
  const Record& truth;  ///< in a wider format
  const Record& own;    ///< in the candidate's
  const Record& candidate;
};

/// A tensor that all three runs have. It points into their records.
struct LayerTensor {
  std::string key;
  Kind kind = Kind::Cut;  ///< or an output, or a parameter's gradient
  std::string layer;
  bool backward = false;
  bool far = false;  ///< from the last tensor that the reference took over
  std::vector<Triple> micro_batches;
  /// Of a parameter's gradient: the norm of the partial sums, which the candidate rounds before they can cancel.
  double partial = 0;
};

/// In the order in which they are computed. Gradients are as they were before clipping.
std::vector<LayerTensor> layer_tensors(const LayerStep& step);

/// What rounding can flip in the reference, as far as the names of its operators tell.
struct Decisions {
  bool slopes = false;  ///< a ReLU or a maximum, which makes a gradient jump
  bool routes = false;  ///< a choice of expert or of a whole number, which makes a value jump too
};

Decisions decisions_in(const Record& truth);

}  // namespace lockstep
