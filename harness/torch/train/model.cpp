#include "harness/torch/train/model.hpp"

#include <fmt/format.h>
#include <torch/utils.h>

#include <stdexcept>
#include <unordered_set>

#include "harness/core/system/wording.hpp"
#include "harness/torch/data/hash.hpp"
#include "harness/torch/train/kept_generator.hpp"

namespace lockstep {
namespace {

Tensors distinct(const torch::OrderedDict<std::string, at::Tensor>& tensors) {
  Tensors found;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const auto& item : tensors) {
    if (item.value().defined() && seen.insert(item.value().unsafeGetTensorImpl()).second) {
      found.set(item.key(), item.value());
    }
  }
  return found;
}

/// Module::to would convert integer buffers too.
void convert(const Tensors& tensors, at::Device device, at::ScalarType dtype) {
  for (const auto& [name, tensor] : tensors) {
    tensor.set_data(tensor.detach().to(device, tensor.is_floating_point() ? dtype : tensor.scalar_type()));
  }
}

}  // namespace

void refuse_too_many(const TrainingConfig& config, const torch::nn::Module& member) {
  const Model model{.parameters = parameters_of(member), .buffers = buffers_of(member)};
  std::int64_t parameters = 0;
  for (const auto& [name, tensor] : model.parameters) parameters += tensor.numel();
  for (const auto& [each, most, what] :
       {std::tuple{parameters, kMostParameters, "parameters"}, {std::ssize(model.saved()), kMostTensors, "tensors"}}) {
    if (each > most) throw std::runtime_error(fmt::format("the model has {} {}; the limit is {}", each, what, most));
    if (each * config.members <= most) continue;
    throw std::runtime_error(fmt::format("--members {} of {} {} each is past the limit of {} in all; {}",
                                         config.members, each, what, most, use_up_to(most / each)));
  }
}

Model Model::build(const TrainingConfig& config, at::Device device, std::int64_t seed) {
  KeptGenerator generator(device);

  Model model;
  for (std::int64_t member = 0; member < config.members; ++member) {
    generator.seed(stream_key(seed, Purpose::Weights, member));
    model.members.push_back(config.scenario.model());
    if (!model.members.back()) throw std::runtime_error("the scenario's model returned a null pointer");
    const std::string prefix = config.ensemble ? fmt::format("{}.", member) : "";
    model.parameters.merge(parameters_of(*model.members.back()), prefix);
    model.buffers.merge(buffers_of(*model.members.back()), prefix);
    if (member == 0) refuse_too_many(config, *model.members.back());
  }
  convert(model.saved(), device, config.dtype());
  return model;
}

void Model::initialize(const TrainingConfig& config, const Batch& first) const {
  if (!config.scenario.initialize) return;
  const torch::NoGradGuard no_grad;
  for (const auto& member : members) config.scenario.initialize(*member, first);
}

std::vector<std::string> Model::after_update(const TrainingConfig& config) const {
  if (!config.scenario.after_update) return {};
  const torch::NoGradGuard no_grad;
  const auto shapes = parameters.map([](const at::Tensor& parameter) { return parameter.sizes().vec(); });
  for (const auto& member : members) config.scenario.after_update(*member);
  std::vector<std::string> reshaped;
  for (const auto& [name, parameter] : parameters) {
    if (parameter.sizes() != shapes[name]) reshaped.push_back(name);
  }
  return reshaped;
}

void Model::set_training(bool training) const {
  for (const auto& member : members) member->train(training);
}

Tensors Model::saved() const {
  Tensors all = parameters;
  all.merge(buffers);
  return all;
}

Tensors parameters_of(const torch::nn::Module& module) { return distinct(module.named_parameters()); }

Tensors buffers_of(const torch::nn::Module& module) { return distinct(module.named_buffers()); }

Tensors gradients_of(const Tensors& parameters) {
  Tensors gradients;
  for (const auto& [name, parameter] : parameters) {
    if (parameter.grad().defined()) gradients.set(name, parameter.grad());
  }
  return gradients;
}

void coalesce_gradients(const Tensors& parameters) {
  for (const auto& [name, parameter] : parameters) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (gradient.defined() && gradient.is_sparse()) gradient = gradient.coalesce();
  }
}

at::Tensor stand_in_for(const at::Tensor& tensor) { return at::zeros({}, tensor.options()).expand(tensor.sizes()); }

Tensors without(const Tensors& tensors, const std::vector<std::string>& names) {
  Tensors rest;
  for (const auto& [key, tensor] : tensors) {
    if (std::ranges::count(names, key.substr(0, key.find('/'))) == 0) rest.set(key, tensor);
  }
  return rest;
}

Tensors copy_of(const Tensors& tensors) {
  return tensors.map([](const at::Tensor& tensor) { return tensor.detach().clone(); });
}

void assign(const Tensors& targets, const Tensors& values) {
  const torch::NoGradGuard no_grad;
  for (const auto& [name, value] : values) {
    if (const at::Tensor* target = targets.find(name)) target->copy_(value);
  }
}

void assign_with_shapes(const Tensors& targets, const Tensors& values) {
  for (const auto& [name, value] : values) {
    const at::Tensor* target = targets.find(name);
    if (target != nullptr && target->sizes() != value.sizes())
      target->set_data(target->detach().new_empty(value.sizes()));
  }
  assign(targets, values);
}

}  // namespace lockstep
