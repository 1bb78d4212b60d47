#pragma once

#include <lockstep/scenario.hpp>

namespace lockstep {

// NOLINTBEGIN(readability-redundant-member-init): with these, -Wextra lets a user leave a field out

/// One optimizer step of one parameter group.
struct Update {
  Tensors parameters{};  ///< those that have a gradient
  /// The optimizer's state as NAME/SLOT, which lasts from step to step and starts empty. It is held to torch::optim's:
  /// `momentum_buffer` for SGD with momentum; `step` (an int64 scalar), `exp_avg` and `exp_avg_sq` for Adam.
  Tensors& slots;
  double lr;            ///< as scheduled for this step
  double weight_decay;  ///< of this group
  const Recipe& recipe;
};

/// Runs the forward and backward passes on some samples, and adds their share of the step's gradient.
using RunPasses = std::function<void(const Batch& samples)>;

/// A faster way to train. Set the parts that it changes. Each must work in the format of the tensors that it is given,
/// which is float64 in the sharpest check.
template <class Model = torch::nn::Module>
struct Mode {
  std::vector<std::string> scenarios{};  ///< those that it is written for; if empty, all
  /// In place of the scenario's, in training.
  std::function<Loss(Model&, const Batch&, Context&)> loss{};
  /// Leaves the gradients in `parameters`, by calling `passes` on the batch or on its consecutive parts.
  std::function<void(const Batch& batch, const RunPasses& passes, const Tensors& parameters)> gradients{};
  /// In place of the optimizer's step, without autograd.
  std::function<void(Update&)> update{};
  /// float16 or bfloat16, if the passes of a float32 model round to that.
  at::ScalarType arithmetic = at::kFloat;
  /// False if it cannot run in float64, as a kernel that reads `float*`. It is then judged in its own format alone.
  bool has_float64 = true;
};

namespace detail {
void add_own_mode(const std::string& name, const Mode<>& mode);
}

/// Gives a mode a name on the command line. Call it from the initialiser of a constant at namespace scope.
template <class Model>
bool register_mode(const std::string& name, const Mode<Model>& mode) {
  detail::add_own_mode(name, {.scenarios = mode.scenarios,
                              .loss = detail::erase(mode.loss),
                              .gradients = mode.gradients,
                              .update = mode.update,
                              .arithmetic = mode.arithmetic,
                              .has_float64 = mode.has_float64});
  return true;
}

// NOLINTEND(readability-redundant-member-init)

}  // namespace lockstep
