// The two sides of judging layer by layer.
#pragma once

#include "harness/torch/train/cut_finder.hpp"
#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// The same loop, whose steps also have the tensors at their cuts. Its modes must have been installed.
std::unique_ptr<Training> with_cuts(std::unique_ptr<Loop> loop);
/// For a loop that shows no cuts. Its twin takes each step from the same weights, without what hides them.
std::unique_ptr<Training> with_cuts_of_twin(std::unique_ptr<Loop> shipped, std::unique_ptr<Loop> twin);

/// One step of a reference that goes on from the leader's tensors at each cut. It keeps its own under the leader's
/// keys.
class CutFollower {
 public:
  /// With a `reach` above zero, it takes over only what is within that share of its own.
  CutFollower(const Tensors& leader, double reach);

  /// Runs the forward pass of these samples. Its backward pass is followed too.
  Pass forward(const Model& model, const Batch& samples, const std::function<Pass()>& pass);
  [[nodiscard]] const Tensors& own() const { return shared_->own; }

 private:
  class Visitor;

  /// The hooks of a graph may outlive the step.
  struct Shared {
    Tensors leader;
    double reach;
    Tensors own;
  };

  std::shared_ptr<Shared> shared_;
  CutFinder finder_;
};

}  // namespace lockstep
