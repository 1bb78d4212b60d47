#pragma once

#include <torch/optim/optimizer.h>

#include <lockstep/noise.hpp>
#include <lockstep/recipe.hpp>
#include <memory>

namespace lockstep {

/// LibTorch's own optimizer for a recipe, with its state by name.
class Optimizer {
 public:
  Optimizer(const Recipe& recipe, const Tensors& parameters);

  /// Sets the rate to the recipe's times `factor`.
  void schedule(double factor);
  /// The rates that `step` uses, one for each parameter group.
  [[nodiscard]] at::Tensor rates() const;
  void step();

  /// As NAME/SLOT. A parameter has no slots before its first update.
  [[nodiscard]] Tensors slots() const;
  /// Replaces all slots with copies of these.
  void load(const Tensors& slots);

 private:
  Tensors parameters_;
  double rate_;
  bool adam_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace lockstep
