#pragma once

#include <lockstep/noise.hpp>
#include <lockstep/recipe.hpp>
#include <memory>
#include <vector>

namespace lockstep {

/// A recipe's update, with its state by name.
class Optimizer {
 public:
  Optimizer(const Recipe& recipe, const Tensors& parameters);
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer() = default;

  /// Sets the rate to the recipe's times `factor`.
  void schedule(double factor) { rate_ = base_rate_ * factor; }
  [[nodiscard]] double rate() const { return rate_; }
  /// The rates that `step` uses, one for each parameter group.
  [[nodiscard]] at::Tensor rates() const;
  virtual void step() = 0;

  /// As NAME/SLOT. A parameter has no slots before its first update.
  [[nodiscard]] virtual Tensors slots() const = 0;
  /// Replaces all slots with copies of these.
  virtual void load(const Tensors& slots) = 0;

 protected:
  struct ParameterGroup {
    Tensors parameters;
    double weight_decay;
  };

  [[nodiscard]] const std::vector<ParameterGroup>& groups() const { return groups_; }

 private:
  std::vector<ParameterGroup> groups_;
  double base_rate_;
  double rate_;
};

/// LibTorch's own, from torch::optim.
std::unique_ptr<Optimizer> plain_optimizer(const Recipe& recipe, const Tensors& parameters);

}  // namespace lockstep
