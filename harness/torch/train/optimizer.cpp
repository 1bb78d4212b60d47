#include "harness/torch/train/optimizer.hpp"

#include <torch/optim.h>

namespace lockstep {
namespace {

namespace optim = torch::optim;

template <class State>
constexpr bool kHasMoments = requires(State state) { state.exp_avg(); };

template <class Algorithm, class Options, class State>
class Plain final : public Optimizer {
 public:
  Plain(const Recipe& recipe, const Tensors& parameters, Options options)
      : Optimizer(recipe, parameters), algorithm_(std::vector<optim::OptimizerParamGroup>(), options) {
    for (const ParameterGroup& group : groups()) {
      algorithm_.add_param_group(
          {group.parameters.values(), std::make_unique<Options>(options.weight_decay(group.weight_decay))});
      parameters_.merge(group.parameters);
    }
  }

  void step() override {
    for (optim::OptimizerParamGroup& group : algorithm_.param_groups()) group.options().set_lr(rate());
    algorithm_.step();
  }

  [[nodiscard]] Tensors slots() const override {
    Tensors slots;
    for (const auto& [name, parameter] : parameters_) {
      const auto found = algorithm_.state().find(parameter.unsafeGetTensorImpl());
      if (found == algorithm_.state().end()) continue;
      const auto& state = dynamic_cast<const State&>(*found->second);
      if constexpr (kHasMoments<State>) {
        slots.set(name + "/step", at::scalar_tensor(state.step(), at::kLong));
        slots.set(name + "/exp_avg", state.exp_avg());
        slots.set(name + "/exp_avg_sq", state.exp_avg_sq());
      } else {
        slots.set(name + "/momentum_buffer", state.momentum_buffer());
      }
    }
    return slots;
  }

  void load(const Tensors& slots) override {
    const Tensors old = this->slots();
    algorithm_.state().clear();
    for (const auto& item : parameters_) {
      // State that only some ranks had is no whole tensor. The step that left it so has diverged.
      const at::Tensor* first = slots.find(item.first + (kHasMoments<State> ? "/exp_avg" : "/momentum_buffer"));
      if (first == nullptr || first->sizes() != item.second.sizes()) continue;
      const auto copy = [&](const std::string& slot) {
        const at::Tensor* spare = old.find(item.first + slot);
        return (spare != nullptr ? *spare : at::empty_like(item.second)).copy_(slots[item.first + slot]);
      };
      auto state = std::make_unique<State>();
      if constexpr (kHasMoments<State>) {
        state->step(slots[item.first + "/step"].item().toLong())
            .exp_avg(copy("/exp_avg"))
            .exp_avg_sq(copy("/exp_avg_sq"));
      } else {
        state->momentum_buffer(copy("/momentum_buffer"));
      }
      algorithm_.state().emplace(item.second.unsafeGetTensorImpl(), std::move(state));
    }
  }

 private:
  Algorithm algorithm_;
  Tensors parameters_;
};

template <class Algorithm, class Options, class State>
std::unique_ptr<Optimizer> plain_adam(const Recipe& recipe, const Tensors& parameters) {
  const auto& adam = std::get<Adam>(recipe.optimizer);
  return std::make_unique<Plain<Algorithm, Options, State>>(
      recipe, parameters, Options(adam.lr).betas({adam.beta1, adam.beta2}).eps(adam.eps));
}

}  // namespace

Optimizer::Optimizer(const Recipe& recipe, const Tensors& parameters)
    : base_rate_(std::visit([](const auto& settings) { return settings.lr; }, recipe.optimizer)), rate_(base_rate_) {
  groups_.push_back(
      {.weight_decay = std::visit([](const auto& settings) { return settings.weight_decay; }, recipe.optimizer)});
  if (recipe.exempt_from_decay) groups_.push_back({.weight_decay = 0});
  for (const auto& [name, parameter] : parameters) {
    groups_[recipe.exempt_from_decay && recipe.exempt_from_decay(name) ? 1 : 0].parameters.set(name, parameter);
  }
}

at::Tensor Optimizer::rates() const { return at::full({std::ssize(groups_)}, rate_, at::kDouble); }

std::unique_ptr<Optimizer> plain_optimizer(const Recipe& recipe, const Tensors& parameters) {
  if (const auto* sgd = std::get_if<Sgd>(&recipe.optimizer)) {
    return std::make_unique<Plain<optim::SGD, optim::SGDOptions, optim::SGDParamState>>(
        recipe, parameters, optim::SGDOptions(sgd->lr).momentum(sgd->momentum));
  }
  return std::get<Adam>(recipe.optimizer).decoupled
             ? plain_adam<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>(recipe, parameters)
             : plain_adam<optim::Adam, optim::AdamOptions, optim::AdamParamState>(recipe, parameters);
}

}  // namespace lockstep
