#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <functional>
#include <lockstep/noise.hpp>
#include <lockstep/recipe.hpp>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace lockstep {

// NOLINTBEGIN(readability-redundant-member-init): with these, -Wextra lets a user leave a field out

enum class Size : std::uint8_t { Small, Full };

/// The result of a forward pass. The step's loss is the sum over the samples, divided by the batch's weight.
struct Loss {
  at::Tensor per_sample;  ///< one value a sample, or a scalar that is their mean
  Tensors outputs{};      ///< further results to compare; the first dimension runs over the samples
};

/// What a scenario has, which decides the modes and faults that fit it.
struct Traits {
  bool images = false;          ///< its batches come from Draw::images, so --data applies
  bool noise = false;           ///< its forward pass draws from the Context
  bool batch_norm = false;      ///< it calls batch_norm; the BatchNorm modules are found without this
  bool regions = false;         ///< it calls Context::region
  bool attention = false;       ///< it calls Context::causal_attention
  bool linear = false;          ///< it calls Context::linear
  bool inner_backward = false;  ///< its forward pass calls autograd, on weights that it finds through parameters()
};

struct Defaults {
  std::int64_t batch = 24;
  std::int64_t samples = 50'000;      ///< in the data set, so Draw::samples stays below it; --data has its own number
  std::int64_t members = 1;           ///< more than one makes an ensemble: independent models that see the same batches
  at::ScalarType dtype = at::kFloat;  ///< of the weights in production: float32, bfloat16 or float64
  std::vector<std::string> modes{};   ///< those that run unless others are named; if empty, all that fit
};

/// A training, described. `Model` is a torch::nn::Module.
template <class Model>
struct Scenario {
  /// Called with the global generator seeded. The harness sets the format and the device.
  std::function<std::shared_ptr<Model>()> model{};
  std::function<Batch(Draw&)> batch{};
  std::function<Loss(Model&, const Batch&, Context&)> loss{};
  /// Optional: what a batch counts for, such as its tokens; by default its samples. It must add up over a batch's
  /// parts.
  std::function<double(const Batch&)> weight{};
  Recipe recipe{};
  /// Optional: an initialisation from the whole first batch.
  std::function<void(Model&, const Batch&)> initialize{};
  /// Optional: runs without autograd after each update, and when an evaluation has swapped in the average. A parameter
  /// to which it gives another shape starts its optimizer state and its average afresh.
  std::function<void(Model&)> after_update{};
  Traits has{};
  Defaults defaults{};
  /// Optional: the buffers that hold something for each place in the batch from step to step, as a recurrent state
  /// does, each with its dimension that runs over the batch. A pass finds in them the rows of its own samples.
  Named<std::int64_t> carried{};
};

namespace detail {

using AnyScenario = Scenario<torch::nn::Module>;

template <class Model, class Result, class... Arguments>
std::function<Result(torch::nn::Module&, Arguments...)> erase(
    const std::function<Result(Model&, Arguments...)>& typed) {
  if (!typed) return nullptr;
  return [typed](torch::nn::Module& model, Arguments... arguments) {
    auto* own = dynamic_cast<Model*>(&model);
    if (own == nullptr) throw std::invalid_argument("it was written for another type of model than " + model.name());
    return typed(*own, arguments...);
  };
}

template <class Model>
AnyScenario erase(const Scenario<Model>& typed) {
  return {.model = typed.model,
          .batch = typed.batch,
          .loss = erase(typed.loss),
          .weight = typed.weight,
          .recipe = typed.recipe,
          .initialize = erase(typed.initialize),
          .after_update = erase(typed.after_update),
          .has = typed.has,
          .defaults = typed.defaults,
          .carried = typed.carried};
}

void add_scenario(const std::string& name, const std::function<AnyScenario(Size)>& describe);

}  // namespace detail

/// Gives a scenario a name on the command line. Call it from the initialiser of a constant at namespace scope.
template <class Model>
bool register_scenario(const std::string& name, Scenario<Model> (*describe)(Size)) {
  detail::add_scenario(name, [describe](Size size) { return detail::erase(describe(size)); });
  return true;
}

/// The same, for a scenario with one size.
template <class Model>
bool register_scenario(const std::string& name, Scenario<Model> (*describe)()) {
  detail::add_scenario(name, [describe](Size) { return detail::erase(describe()); });
  return true;
}

// NOLINTEND(readability-redundant-member-init)

}  // namespace lockstep
