#include "harness/torch/train/vetting.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_set>

#include "harness/torch/train/data_loader.hpp"
#include "harness/torch/train/errors.hpp"
#include "harness/torch/train/interceptor.hpp"
#include "harness/torch/train/kept_generator.hpp"
#include "harness/torch/train/pass.hpp"

namespace lockstep {
namespace {

constexpr std::int64_t kVettedRows = 5;
constexpr std::int64_t kVettedSteps = 5;

template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> pattern, Arguments&&... arguments) {
  throw std::runtime_error(fmt::format(pattern, std::forward<Arguments>(arguments)...));
}

/// The name of the first tensor that the other lacks or has otherwise.
std::optional<std::string> first_unlike(const Tensors& one, const Tensors& other) {
  for (const auto& [name, tensor] : one) {
    const at::Tensor* twin = other.find(name);
    const bool alike = twin != nullptr && twin->sizes() == tensor.sizes() && twin->dtype() == tensor.dtype() &&
                       (twin->equal(tensor) || twin->allclose(tensor, 1e-5, 1e-6, /*equal_nan=*/true));
    if (!alike) return name;
  }
  return std::nullopt;
}

Batch batch_of(const TrainingConfig& config, std::int64_t first = 0) {
  DataLoader loader(config);
  return loader.batch(0, loader.samples(0, config.seed).slice(0, first, kVettedRows));
}

/// A mistake that only the later samples show is in their number.
void vet_sample_count(const TrainingConfig& config) {
  if (config.images && config.scenario.has.images) return;
  const auto make = [&](std::int64_t first, std::int64_t end) {
    DataLoader(config).batch(0, at::arange(first, end, at::kLong));
  };
  const std::int64_t count = config.scenario.defaults.samples;
  make(0, std::min(count, kVettedRows));
  try {
    make(std::max<std::int64_t>(0, count - kVettedRows), count);
  } catch (const std::exception& error) {
    refuse("the data has fewer than {} samples; set defaults.samples to their number.\n({})", count, message_of(error));
  }
}

void vet_batches(const TrainingConfig& config) {
  vet_sample_count(config);
  const Batch batch = batch_of(config);
  if (const auto name = first_unlike(batch, batch_of(config))) {
    refuse(
        "the data is not seeded: the batch's '{}' differs each time that it is made. Take random numbers from the "
        "Draw, as in draw.normal({{8}}), and stored samples by draw.samples().",
        *name);
  }
  if (!config.distributed || !config.splits_batch || rows_of(batch) < 2) return;
  if (const auto name =
          first_unlike(batch.map([](const at::Tensor& all) { return all.slice(0, 1); }), batch_of(config, 1))) {
    refuse(
        "a sample's '{}' depends on its place in the batch or on the others in it, so ranks cannot each make their "
        "own shard. Take random numbers from the Draw and stored samples by draw.samples(), and pad to a fixed length.",
        *name);
  }
}

void vet_weights(const Model& model, const Model& again) {
  if (model.parameters.empty()) refuse("the model has no parameter; use register_module or register_parameter");
  for (const auto& [name, parameter] : model.parameters) {
    const at::Tensor* twin = again.parameters.find(name);
    if (twin != nullptr && twin->is_alias_of(parameter)) {
      refuse(
          "each model that the scenario makes has the very same '{}'. Make a new one at each call, or the two sides "
          "would train one tensor.",
          name);
    }
  }
  if (const auto name = first_unlike(model.saved(), again.saved())) {
    refuse(
        "the model is not seeded: '{}' differs each time that it is made. Initialise it from LibTorch's own "
        "generator, which lockstep seeds.",
        *name);
  }
}

/// The tensors in which a backward pass would leave a gradient.
std::unordered_set<c10::TensorImpl*> leaves_of(const at::Tensor& loss) {
  std::unordered_set<c10::TensorImpl*> leaves;
  std::unordered_set<torch::autograd::Node*> seen{nullptr};
  std::vector<torch::autograd::Node*> pending{loss.grad_fn().get()};
  while (!pending.empty()) {
    torch::autograd::Node* node = pending.back();
    pending.pop_back();
    if (!seen.insert(node).second) continue;
    if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node))
      leaves.insert(leaf->variable.unsafeGetTensorImpl());
    for (const torch::autograd::Edge& edge : node->next_edges()) pending.push_back(edge.function.get());
  }
  return leaves;
}

at::Tensor loss_of(const TrainingConfig& config, const Model& model) {
  return forward_member(config, *model.members.front(), batch_of(config), ForwardOptions::of_step(config, 0)).loss;
}

void vet_graph(const TrainingConfig& config, const Model& model) {
  const at::Tensor loss = loss_of(config, model);
  if (!loss.requires_grad())
    refuse("the loss depends on no trainable parameter; look for detach, item or a NoGradGuard");
  // An input may take a gradient too, but only a weight is in two passes.
  const at::Tensor again = loss_of(config, model);
  std::unordered_set<c10::TensorImpl*> strays = leaves_of(loss);
  for (const auto& [name, parameter] : model.parameters) strays.erase(parameter.unsafeGetTensorImpl());
  for (c10::TensorImpl* leaf : leaves_of(again)) {
    if (!strays.contains(leaf)) continue;
    refuse(
        "a parameter of the shape [{}] is not registered: it takes a gradient, but no optimizer would train it. Pass "
        "it to register_parameter, or its layer to register_module.",
        fmt::join(leaf->sizes(), ", "));
  }
}

/// By name, of the trainable parameters; undefined for one that the loss does not depend on.
Tensors trial_gradients(const TrainingConfig& config, const Model& model) {
  loss_of(config, model).sum().backward();
  Tensors gradients;
  for (const auto& [name, parameter] : model.parameters) {
    if (parameter.requires_grad()) gradients.set(name, parameter.grad());
  }
  return gradients;
}

void vet_gradients(const TrainingConfig& config, const Model& model) {
  for (const auto& [name, gradient] : trial_gradients(config, model)) {
    if (gradient.defined() && gradient.layout() != at::kStrided)
      refuse("'{}' gets a sparse gradient, which cannot be judged; switch the layer's sparse option off", name);
  }
}

/// A mode that is never asked for anything would pass without having run.
void vet_traits(const TrainingConfig& config, const Model& model) {
  bool regions = false;
  bool attention = false;
  const detail::Overrides overrides{.region =
                                        [&](const at::Tensor& x, const Context::Region& work, Context& context) {
                                          regions = true;
                                          return work(x, context);
                                        },
                                    .causal_attention =
                                        [&](const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
                                          attention = true;
                                          return Context({}, /*training=*/true).causal_attention(query, key, value);
                                        }};
  for (const auto& [feature, mode, trait, call, called] :
       {std::tuple{Feature::RecomputesRegions, "checkpoint", "regions", "region", &regions},
        {Feature::FusesAttention, "fused-attention", "attention", "causal_attention", &attention}}) {
    if (!config.has(feature)) continue;
    // Several steps, since a model may skip layers at random.
    for (std::int64_t step = 0; step < kVettedSteps && !*called; ++step) {
      ForwardOptions options = ForwardOptions::of_step(config, step);
      options.overrides = &overrides;
      forward_member(config, *model.members.front(), batch_of(config), options);
    }
    if (!*called)
      refuse("has.{} is set, but the forward pass never calls Context::{}, so {} would change nothing", trait, call,
             mode);
  }
}

TrainingConfig one_member(TrainingConfig config) {
  config.members = 1;
  config.ensemble = false;
  config.timed = false;
  return config;
}

/// Builds one member without memory, so that too many of a large model are refused before any is made.
void vet_size(const TrainingConfig& config) {
  std::shared_ptr<torch::nn::Module> member;
  try {
    const Interceptor on_meta([](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
      if (const auto place = op.schema().argumentIndexWithName("device"))
        torch::jit::peek(stack, *place, op.schema().arguments().size()) = at::Device(at::kMeta);
      op.callBoxed(stack);
    });
    member = config.scenario.model();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it reads its values, so it is counted once built
  }
  if (member) refuse_too_many(config, *member);
}

void vet_float64(TrainingConfig config) {
  const at::ScalarType narrow = config.dtype();
  config.storage = Precision::Float64;
  const Model model = Model::build(config, config.device, config.seed);
  std::string culprit = "Make tensors with the options of an input, and register constants as buffers";
  try {
    for (const auto& [name, tensor] : batch_of(config)) {
      if (tensor.scalar_type() == narrow)
        culprit = fmt::format("The batch's '{}' stays so; convert it with .to(draw.dtype())", name);
    }
    model.initialize(config, batch_of(config));
    loss_of(config, model);
  } catch (const std::exception& error) {
    refuse(
        "the scenario has a hard-coded {}: it runs in that format, but not in float64, which the sharpest check uses. "
        "{}.\n({})",
        name_of(precision_of(narrow)), culprit, message_of(error));
  }
}

}  // namespace

void vet_scenario(const TrainingConfig& given) {
  const KeptGenerator generator(given.device);
  const TrainingConfig config = one_member(given);
  if (!config.scenario.model) refuse("the scenario has no .model");
  if (given.members > 1) vet_size(given);
  {
    const Model model = Model::build(config, config.device, config.seed);
    if (!config.scenario.batch || !config.scenario.loss)
      refuse("the scenario has no {}", config.scenario.batch ? ".loss" : ".batch");
    vet_weights(model, Model::build(config, config.device, config.seed));
    vet_batches(config);
    model.initialize(config, batch_of(config));
    vet_graph(config, model);
    vet_gradients(config, model);
    vet_traits(config, model);
  }
  if (config.storage != Precision::Float64) vet_float64(config);
}

bool has_unused_parameters(const TrainingConfig& given) {
  const KeptGenerator generator(given.device);
  const TrainingConfig config = one_member(given);
  const Model model = Model::build(config, config.device, config.seed);
  model.initialize(config, batch_of(config));
  return !std::ranges::all_of(trial_gradients(config, model).values(), &at::Tensor::defined);
}

}  // namespace lockstep
