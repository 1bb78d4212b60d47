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

/// Nothing unless all three runs have it, in floating point and in one shape.
std::optional<Triple> triple_of(const LayerStep& step, const std::string& key);

/// A tensor of the reference. It points into their records.
struct LayerTensor {
  std::string key;
  Kind kind = Kind::Cut;  ///< or an output, or a parameter's gradient
  std::string layer;
  bool backward = false;
  bool far = false;                   ///< from the last tensor that the reference took over
  std::vector<Triple> micro_batches;  ///< none if the candidate lacks it
  /// Of a parameter's gradient: the norm of the partial sums, which the candidate rounds before they can cancel.
  double partial = 0;
  std::optional<double> terms;  ///< and the norm of all its terms, if it is small and the recorder has measured that
  double magnified = 0;  ///< of a cut's gradient: the norm of the terms that cancel in it, as attention's mean key does
  double from_shipped = 0;  ///< of a parameter's gradient, if the candidate is a twin of what ships
  bool rounded = false;     ///< the candidate shows it only in FP8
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
