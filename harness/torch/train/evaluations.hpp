#pragma once

#include "harness/torch/train/optimizer.hpp"

namespace lockstep {

/// Serves an optimizer that evaluates the loss again within its step, as L-BFGS does. Each evaluation's loss and
/// gradients are kept as optimizer state, so that a follower's optimizer can be given the very same.
class Evaluations {
 public:
  /// The closure for one step, whose first evaluation gave `loss`. `again` makes another. `leader` has the `kept` of
  /// the run to follow, if there is one.
  Optimizer::Closure closure_for(const Tensors& parameters, const at::Tensor& loss, Optimizer::Closure again,
                                 Tensors leader = {});

  [[nodiscard]] const Tensors& kept() const { return kept_; }

 private:
  Tensors kept_;
};

}  // namespace lockstep
