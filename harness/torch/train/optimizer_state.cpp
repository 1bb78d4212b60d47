#include "harness/torch/train/optimizer_state.hpp"

#include <torch/optim.h>

#include <unordered_set>

namespace lockstep {
namespace {

namespace optim = torch::optim;

/// Calls `visit` with a value of the type of state that the optimizer keeps. False if that is not known.
bool with_state_type(const optim::Optimizer& optimizer, const auto& visit) {
  const auto is = [&](const std::type_info& type, auto&& state) {
    if (typeid(optimizer) == type) visit(state);
    return typeid(optimizer) == type;
  };
  return is(typeid(optim::SGD), optim::SGDParamState()) || is(typeid(optim::Adam), optim::AdamParamState()) ||
         is(typeid(optim::AdamW), optim::AdamWParamState()) || is(typeid(optim::Adagrad), optim::AdagradParamState()) ||
         is(typeid(optim::RMSprop), optim::RMSpropParamState());
}

/// The tensors of a state, of which the first is always in use.
template <class State>
std::vector<std::pair<const char*, at::Tensor*>> tensors_in(State& state) {
  if constexpr (requires { state.exp_avg(); }) {
    return {{"/exp_avg", &state.exp_avg()},
            {"/exp_avg_sq", &state.exp_avg_sq()},
            {"/max_exp_avg_sq", &state.max_exp_avg_sq()}};
  } else if constexpr (requires { state.square_avg(); }) {
    return {{"/square_avg", &state.square_avg()},
            {"/momentum_buffer", &state.momentum_buffer()},
            {"/grad_avg", &state.grad_avg()}};
  } else if constexpr (requires { state.sum(); }) {
    return {{"/sum", &state.sum()}};
  } else {
    return {{"/momentum_buffer", &state.momentum_buffer()}};
  }
}

/// Adagrad makes its state when it is constructed, and not at its first step.
void start_adagrad(optim::Optimizer& optimizer) {
  for (optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      auto& state = optimizer.state()[parameter.unsafeGetTensorImpl()];
      if (state) continue;
      const double first = dynamic_cast<const optim::AdagradOptions&>(optimizer.defaults()).initial_accumulator_value();
      auto fresh = std::make_unique<optim::AdagradParamState>();
      fresh->step(0).sum(at::full_like(parameter.detach(), first));
      state = std::move(fresh);
    }
  }
}

}  // namespace

bool is_stock(const optim::Optimizer& optimizer) {
  return with_state_type(optimizer, [](const auto&) {});
}

Tensors optimizer_state_of(optim::Optimizer& optimizer, const Tensors& parameters) {
  Tensors slots;
  with_state_type(optimizer, [&]<class State>(const State&) {
    for (const auto& [name, parameter] : parameters) {
      const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (found == optimizer.state().end()) continue;
      auto& state = dynamic_cast<State&>(*found->second);
      if constexpr (requires { state.step(); }) slots.set(name + "/step", at::scalar_tensor(state.step(), at::kLong));
      for (const auto& [slot, tensor] : tensors_in(state)) {
        if (tensor->defined()) slots.set(name + slot, *tensor);
      }
    }
  });
  return slots;
}

void load_optimizer_state(optim::Optimizer& optimizer, const Tensors& parameters, const Tensors& slots) {
  const Tensors old = optimizer_state_of(optimizer, parameters);
  with_state_type(optimizer, [&]<class State>(const State&) {
    std::unordered_set<const c10::TensorImpl*> held;
    for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
      for (const at::Tensor& parameter : group.params()) held.insert(parameter.unsafeGetTensorImpl());
    }
    optimizer.state().clear();
    for (const auto& [name, parameter] : parameters) {
      auto state = std::make_unique<State>();
      // State that only some ranks had is no whole tensor. The step that left it so has diverged.
      const at::Tensor* first = slots.find(name + tensors_in(*state).front().first);
      if (first == nullptr || first->sizes() != parameter.sizes() || !held.contains(parameter.unsafeGetTensorImpl()))
        continue;
      if constexpr (requires { state->step(); }) state->step(slots[name + "/step"].item().toLong());
      for (const auto& [slot, tensor] : tensors_in(*state)) {
        const at::Tensor* given = slots.find(name + slot);
        if (given == nullptr) continue;
        const at::Tensor* spare = old.find(name + slot);
        const bool fits =
            spare != nullptr && spare->sizes() == parameter.sizes() && spare->options().type_equal(parameter.options());
        *tensor = (fits ? *spare : at::empty_like(parameter.detach())).copy_(given->to_dense());
      }
      optimizer.state().emplace(parameter.unsafeGetTensorImpl(), std::move(state));
    }
    if constexpr (std::is_same_v<State, optim::AdagradParamState>) start_adagrad(optimizer);
  });
}

}  // namespace lockstep
