#include "harness/torch/recorder/trainees.hpp"

#include <c10/util/Type.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/optim.h>

#include "harness/core/judge/margins.hpp"
#include "harness/torch/train/optimizer_state.hpp"

namespace lockstep {

Trainees::Trainees(const Recorder::Modules& modules, Recorder::Optimizers optimizers)
    : optimizers_(std::move(optimizers)) {
  std::unordered_map<const c10::TensorImpl*, std::string> names;
  const auto add = [&](Tensors& to, const std::string& name, const at::Tensor& tensor) {
    if (!names.try_emplace(tensor.unsafeGetTensorImpl(), name).second) return;
    if (to.find(name) != nullptr)
      throw std::invalid_argument(
          fmt::format("two of the Recorder's tensors are named '{}'; give each module its own name", name));
    to.set(name, tensor);
  };
  for (const auto& [name, module] : modules) {
    const std::string prefix = name.empty() ? "" : name + ".";
    for (const auto& [own, tensor] : parameters_of(module)) add(model_.parameters, prefix + own, tensor);
    for (const auto& [own, tensor] : buffers_of(module)) add(model_.buffers, prefix + own, tensor);
  }
  const std::size_t in_modules = model_.parameters.size();
  Tensors taken;
  for (const torch::optim::Optimizer& optimizer : optimizers_) {
    Tensors& held = held_.emplace_back();
    Tensors& first = first_held_.emplace_back();
    for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        add(model_.parameters, fmt::format("outside_the_model.{}", model_.parameters.size() - in_modules), parameter);
        const std::string& name = names[parameter.unsafeGetTensorImpl()];
        held.set(name, parameter);
        if (taken.find(name) == nullptr) first.set(name, parameter);
      }
    }
    taken.merge(held);
  }
  if (taken.empty()) throw std::invalid_argument("the Recorder's optimizers hold no parameter");
}

std::size_t Trainees::place_of(const torch::optim::Optimizer& optimizer) const {
  const auto found = std::ranges::find(optimizers_, &optimizer, [](const auto& one) { return &one.get(); });
  if (found == optimizers_.end())
    throw std::invalid_argument("Recorder::step got an optimizer that its constructor did not");
  return found - optimizers_.begin();
}

Tensors Trainees::state() const {
  Tensors state;
  state.merge(model_.parameters, "param/");
  state.merge(model_.buffers, "buffer/");
  for (std::size_t place = 0; place < optimizers_.size(); ++place)
    state.merge(optimizer_state_of(optimizers_[place], first_held_[place]), "optim/");
  return state;
}

void Trainees::load(const Tensors& state) const {
  for (const auto& [key, own] : this->state()) {
    const at::Tensor* given = state.find(key);
    // Past autograd's count of versions, since the loop may still have a graph.
    if (given != nullptr && given->sizes() == own.sizes() && !own.is_sparse()) own.variable_data().copy_(*given);
  }
}

void Trainees::widen() const {
  for (const auto& [name, tensor] : model_.saved()) {
    if (!tensor.is_floating_point()) continue;
    tensor.set_data(tensor.detach().to(at::kDouble));
    if (tensor.grad().defined()) tensor.mutable_grad() = tensor.grad().to(at::kDouble);
  }
  for (std::size_t place = 0; place < optimizers_.size(); ++place)
    load_optimizer_state(optimizers_[place], held_[place], optimizer_state_of(optimizers_[place], held_[place]));
}

void Trainees::describe(Header& header) const {
  Formats& formats = header.setup.formats;
  formats.storage = Precision::Float64;
  for (const auto& item : model_.parameters) {
    header.order.push_back(item.first);
    formats.storage = std::max(formats.storage, precision_of(item.second.scalar_type()));
    const auto holds = [&](const Tensors& held) { return held.find(item.first) != nullptr; };
    if (!item.second.requires_grad() || std::ranges::none_of(held_, holds))
      (item.second.requires_grad() ? header.unheld : header.frozen).insert(item.first);
  }
  std::set<std::string> classes;
  for (const torch::optim::Optimizer& optimizer : optimizers_) {
    classes.insert(c10::demangle(typeid(optimizer).name()));
    const auto remember = [&](const auto* adam) {
      if (adam != nullptr) formats.memory = std::max(formats.memory, tolerance::memory_of(std::get<1>(adam->betas())));
    };
    remember(dynamic_cast<const torch::optim::AdamOptions*>(&optimizer.defaults()));
    remember(dynamic_cast<const torch::optim::AdamWOptions*>(&optimizer.defaults()));
    if (!is_stock(optimizer)) header.records.erase(Kind::LearningRate);
  }
  header.env.set("optimizers", fmt::to_string(fmt::join(classes, ", ")));
}

}  // namespace lockstep
