#pragma once

#include <ATen/core/grad_mode.h>

#include "harness/torch/distributed/group.hpp"
#include "harness/torch/train/pass.hpp"

namespace lockstep {

/// A stage's place in its pipeline.
struct StageLinks {
  const Group* stages;
  at::Device device;
  at::ScalarType dtype;              ///< of the loss
  std::optional<std::size_t> first;  ///< the boundary at which it takes over from the stage before
  std::optional<std::size_t> last;   ///< and the one at which it hands on
};

/// One micro-batch on one stage. The scenario's forward pass is one function, so every stage starts it. Earlier regions
/// are skipped and give zeros, the code between them runs on those without a graph, and the stage leaves the function
/// at its last boundary.
class StagePass {
 public:
  /// Takes its input from the stage before.
  explicit StagePass(const StageLinks& links);

  /// Before the last stage, the loss is a zero whose backward pass fetches the gradient from the next.
  Pass forward(const std::function<Pass()>& pass);
  /// Within `forward`. `run` computes the region.
  at::Tensor region(const at::Tensor& x, Context& context, const std::function<at::Tensor(const at::Tensor&)>& run);
  /// After the backward pass.
  void send_gradient() const;

 private:
  at::Tensor cross(const at::Tensor& tensor, Context& context);

  StageLinks links_;
  std::size_t boundary_ = 0;  ///< the next
  /// For each region so far, the form of its result and the number of draws until its end; and those draws.
  Message header_;
  at::Tensor received_;
  at::Tensor sent_;
  std::optional<at::NoGradGuard> skipping_;
};

}  // namespace lockstep
