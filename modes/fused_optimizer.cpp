#include "modes/fused_optimizer.hpp"

#include <ATen/ATen.h>

#include "harness/torch/train/registry.hpp"

namespace lockstep {
namespace {

/// The kernels walk the memory of all their tensors in step, and are silently wrong if the layouts differ.
at::Tensor laid_out_like(const at::Tensor& parameter, const at::Tensor& tensor) {
  return at::empty_like(parameter).copy_(tensor);
}

class Fused final : public Optimizer {
 public:
  Fused(const Recipe& recipe, const Tensors& parameters)
      : Optimizer(recipe, parameters), settings_(recipe.optimizer), parameters_(parameters) {}

  void step() override {
    for (const ParameterGroup& group : groups()) {
      Tensors trained;
      std::vector<at::Tensor> gradients;
      for (const auto& [name, gradient] : gradients_of(group.parameters)) {
        const at::Tensor& parameter = group.parameters[name];
        trained.set(name, parameter);
        const bool alike = !gradient.is_sparse() && gradient.strides() == parameter.strides();
        gradients.push_back(alike ? gradient : laid_out_like(parameter, gradient.to_dense()));
      }
      if (trained.empty()) continue;
      std::visit([&](const auto& settings) { update(settings, trained, gradients, group.weight_decay); }, settings_);
    }
  }

  [[nodiscard]] Tensors state() const override {
    Tensors shown;
    for (const auto& [key, slot] : slots_) shown.set(key, key.ends_with("/step") ? slot.to(at::kLong) : slot);
    return shown;
  }

  void load(const Tensors& slots) override {
    slots_ = {};
    for (const auto& [key, slot] : slots) {
      const at::Tensor& parameter = parameters_[key.substr(0, key.rfind('/'))];
      slots_.set(key,
                 key.ends_with("/step") ? slot.to(parameter.device(), at::kFloat) : laid_out_like(parameter, slot));
    }
  }

 private:
  /// One slot of each parameter, which starts at zero. The kernels count steps in float32.
  std::vector<at::Tensor> slot(const Tensors& trained, const std::string& which) {
    std::vector<at::Tensor> each;
    for (const auto& [name, parameter] : trained) {
      const std::string key = name + which;
      if (slots_.find(key) == nullptr) {
        slots_.set(key,
                   which == "/step" ? at::zeros({}, parameter.options().dtype(at::kFloat)) : at::zeros_like(parameter));
      }
      each.push_back(slots_[key]);
    }
    return each;
  }

  void update(const Sgd& sgd, const Tensors& trained, at::TensorList gradients, double decay) {
    // Without dampening, a first step is an ordinary one from a momentum of zero.
    at::_fused_sgd_(
        trained.values(), gradients, sgd.momentum != 0 ? slot(trained, "/momentum_buffer") : std::vector<at::Tensor>(),
        decay, sgd.momentum, rate(), /*dampening=*/0, /*nesterov=*/false, /*maximize=*/false, /*is_first_step=*/false);
  }

  void update(const Adam& adam, const Tensors& trained, at::TensorList gradients, double decay) {
    const std::vector<at::Tensor> steps = slot(trained, "/step");
    at::_foreach_add_(steps, 1);
    const auto kernel = [&](const auto&... arguments) {
      adam.decoupled ? at::_fused_adamw_(arguments...) : at::_fused_adam_(arguments...);
    };
    kernel(trained.values(), gradients, slot(trained, "/exp_avg"), slot(trained, "/exp_avg_sq"), at::TensorList(),
           steps, rate(), adam.beta1, adam.beta2, decay, adam.eps, /*amsgrad=*/false, /*maximize=*/false);
  }

  std::variant<Sgd, Adam> settings_;
  Tensors parameters_;
  Tensors slots_;
};

void install_fused_optimizer(Loop& loop) {
  loop.new_optimizer = [](const Recipe& recipe, const Tensors& parameters, const Tensors&) {
    return fused_optimizer(recipe, parameters);
  };
}

const bool kHasFusedOptimizer = add_mode({.name = "fused-optimizer",
                                          .replaces = {"the update"},
                                          .needs = needs_known_update,
                                          .install = install_fused_optimizer});

}  // namespace

std::unique_ptr<Optimizer> fused_optimizer(const Recipe& recipe, const Tensors& parameters) {
  return std::make_unique<Fused>(recipe, parameters);
}

}  // namespace lockstep
