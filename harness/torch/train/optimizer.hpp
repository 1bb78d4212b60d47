#pragma once

#include <lockstep/noise.hpp>
#include <lockstep/recipe.hpp>
#include <memory>
#include <vector>

namespace lockstep {

/// A recipe's update, with its state by name.
class Optimizer {
 public:
  /// Gives the loss, after it has found the gradients anew if the weights have moved.
  using Closure = std::function<at::Tensor()>;

  Optimizer(const Recipe& recipe, const Tensors& parameters);
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer() = default;

  /// Sets the rate to the recipe's times `factor`.
  virtual void schedule(double factor) { rate_ = base_rate_ * factor; }
  [[nodiscard]] double rate() const { return rate_; }
  /// The rates that `step` uses, one for each parameter group.
  [[nodiscard]] virtual at::Tensor rates() const;
  /// Where several optimizers take turns: says whose it is, and drops the gradients of the other parameters.
  virtual void begin_turn(std::size_t /*turn*/) {}
  virtual void step() = 0;

  /// As NAME/SLOT. A parameter has no slots before its first update.
  [[nodiscard]] virtual Tensors state() const = 0;
  /// Replaces all slots with copies of these.
  virtual void load(const Tensors& slots) = 0;
  /// Drops the state of these parameters.
  virtual void forget(const std::vector<std::string>& names);

  /// Then it has state that is in no slot, may need whole tensors, and may call `closure`.
  [[nodiscard]] virtual bool is_opaque() const { return false; }
  /// All of its state, as a checkpoint would hold it, and the reverse.
  [[nodiscard]] virtual Tensors save() const { return state(); }
  virtual void restore(const Tensors& saved) { load(saved); }

  Closure closure;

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

/// Where a mode holds only some of the parameters, or in other shapes, `whole` has a tensor of the model's shape for
/// each.
using NewOptimizer =
    std::function<std::unique_ptr<Optimizer>(const Recipe&, const Tensors& parameters, const Tensors& whole)>;

/// From torch::optim, or from the recipe's factory.
std::unique_ptr<Optimizer> plain_optimizer(const Recipe& recipe, const Tensors& parameters, const Tensors& whole);

/// What `make` gives or, if the recipe has turns, one that has each of theirs. `numbered` names begin with a member's
/// number.
std::unique_ptr<Optimizer> optimizer_of(const Recipe& recipe, const Tensors& parameters, const Tensors& whole,
                                        bool numbered, const NewOptimizer& make = plain_optimizer);

/// Whether an optimizer of the recipe comes from a factory.
bool has_factory(const Recipe& recipe);

}  // namespace lockstep
