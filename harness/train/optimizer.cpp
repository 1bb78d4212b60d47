#include "harness/train/optimizer.hpp"

#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>

namespace lockstep {
namespace {

namespace optim = torch::optim;

std::unique_ptr<optim::Optimizer> make(const Sgd& sgd, const std::vector<at::Tensor>& parameters) {
  return std::make_unique<optim::SGD>(parameters,
                                      optim::SGDOptions(sgd.lr).momentum(sgd.momentum).weight_decay(sgd.weight_decay));
}

std::unique_ptr<optim::Optimizer> make(const Adam& adam, const std::vector<at::Tensor>& parameters) {
  return std::make_unique<optim::Adam>(
      parameters,
      optim::AdamOptions(adam.lr).betas({adam.beta1, adam.beta2}).eps(adam.eps).weight_decay(adam.weight_decay));
}

}  // namespace

Optimizer::Optimizer(const Recipe& recipe, const Tensors& parameters)
    : parameters_(parameters),
      rate_(std::visit([](const auto& settings) { return settings.lr; }, recipe.optimizer)),
      adam_(std::holds_alternative<Adam>(recipe.optimizer)),
      optimizer_(
          std::visit([&](const auto& settings) { return make(settings, parameters.values()); }, recipe.optimizer)) {}

void Optimizer::schedule(double factor) { optimizer_->param_groups().front().options().set_lr(rate_ * factor); }

at::Tensor Optimizer::rates() const {
  return at::full({1}, optimizer_->param_groups().front().options().get_lr(), at::kDouble);
}

void Optimizer::step() { optimizer_->step(); }

Tensors Optimizer::slots() const {
  Tensors slots;
  for (const auto& [name, parameter] : parameters_) {
    const auto found = optimizer_->state().find(parameter.unsafeGetTensorImpl());
    if (found == optimizer_->state().end()) continue;
    if (adam_) {
      const auto& state = dynamic_cast<const optim::AdamParamState&>(*found->second);
      slots.set(name + "/step", at::scalar_tensor(state.step(), at::kLong));
      slots.set(name + "/exp_avg", state.exp_avg());
      slots.set(name + "/exp_avg_sq", state.exp_avg_sq());
    } else {
      slots.set(name + "/momentum_buffer", dynamic_cast<const optim::SGDParamState&>(*found->second).momentum_buffer());
    }
  }
  return slots;
}

void Optimizer::load(const Tensors& slots) {
  const Tensors old = this->slots();
  optimizer_->state().clear();
  for (const auto& item : parameters_) {
    const at::Tensor& parameter = item.second;
    const auto copy = [&](const std::string& slot) {
      const at::Tensor* spare = old.find(item.first + slot);
      return (spare != nullptr ? *spare : at::empty_like(parameter)).copy_(slots[item.first + slot]);
    };
    if (const at::Tensor* step = slots.find(item.first + "/step"); adam_ && step != nullptr) {
      auto state = std::make_unique<optim::AdamParamState>();
      state->step(step->item<std::int64_t>()).exp_avg(copy("/exp_avg")).exp_avg_sq(copy("/exp_avg_sq"));
      optimizer_->state()[parameter.unsafeGetTensorImpl()] = std::move(state);
    } else if (!adam_ && slots.find(item.first + "/momentum_buffer") != nullptr) {
      auto state = std::make_unique<optim::SGDParamState>();
      state->momentum_buffer(copy("/momentum_buffer"));
      optimizer_->state()[parameter.unsafeGetTensorImpl()] = std::move(state);
    }
  }
}

}  // namespace lockstep
