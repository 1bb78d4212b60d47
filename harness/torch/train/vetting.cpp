#include "harness/torch/train/vetting.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_set>

#include "harness/core/trace/key.hpp"
#include "harness/torch/train/data_loader.hpp"
#include "harness/torch/train/errors.hpp"
#include "harness/torch/train/interceptor.hpp"
#include "harness/torch/train/kept_generator.hpp"
#include "harness/torch/train/pass.hpp"
#include "harness/torch/train/stock_draws.hpp"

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

Batch batch_of(const TrainingConfig& config) {
  DataLoader loader(config);
  return loader.batch(0, loader.samples(0, config.seed).slice(0, 0, kVettedRows));
}

/// A mistake that only the later samples show is in their number.
void vet_sample_count(const TrainingConfig& config) {
  if (config.images && config.scenario.has.images) return;
  const auto make = [&](std::int64_t first, std::int64_t end) {
    DataLoader(config).batch(0, at::arange(first, end, at::kLong));
  };
  const std::int64_t count = config.scenario.defaults.samples;
  const std::int64_t rows = std::min(config.batch, kVettedRows);
  make(0, std::min(count, rows));
  try {
    make(std::max<std::int64_t>(0, count - rows), count);
  } catch (const std::exception& error) {
    refuse("the data has fewer than {} samples; set defaults.samples to their number.\n({})", count, message_of(error));
  }
}

void vet_batches(const TrainingConfig& config) {
  vet_sample_count(config);
  if (const auto name = first_unlike(batch_of(config), batch_of(config))) {
    refuse(
        "the data is not seeded: the batch's '{}' differs each time that it is made. Take random numbers from the "
        "Draw, as in draw.normal({{8}}), and stored samples by draw.samples().",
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

void vet_carried(const TrainingConfig& config, const Model& model, bool ensemble) {
  for (const auto& [name, axis] : config.scenario.carried) {
    const at::Tensor* buffer = model.buffers.find(name);
    if (buffer == nullptr) refuse("'{}' is carried, but is no buffer; pass it to register_buffer", name);
    if (ensemble) refuse("an ensemble cannot carry state; leave --members out");
    if (axis < 0 || axis >= buffer->dim() || buffer->size(axis) < config.batch) {
      refuse("the carried '{}' has the shape [{}]; its dimension {} must have a row for each of the batch's {} samples",
             name, fmt::join(buffer->sizes(), ", "), axis, config.batch);
    }
  }
}

/// A pass that starts from this state and from one seed, with its loss divided by the batch's weight.
Pass pass_from(const TrainingConfig& config, const Model& model, const Tensors& state, const Batch& batch) {
  KeptGenerator generator(config.device);
  generator.seed(0);
  assign_with_shapes(model.saved(), state);
  return forward(config, model, batch, ForwardOptions::of_step(config, 0), config.weight_of(batch));
}

/// In float64, where rounding cannot be taken for either mistake.
void vet_passes(TrainingConfig config, const Model& model) {
  const Batch batch = batch_of(config);
  const Tensors state = copy_of(model.saved());
  const auto loss_on = [&](const Batch& samples) {
    return pass_from(config, model, state, samples).loss.item<double>();
  };
  const Pass first = pass_from(config, model, state, batch);
  if (const double once = first.loss.item<double>(), again = loss_on(batch);
      std::abs(again - once) > 1e-5 * std::abs(once)) {
    refuse(
        "the model has unregistered state: from the same parameters, buffers and samples, its loss is {:.6g} and then "
        "{:.6g}. Pass what it keeps between steps to register_buffer, and change that in place. If it has a row for "
        "each sample, name it in `carried` too. Take random numbers from the Context.",
        once, again);
  }
  if (config.batch < 4 || first.rows.find(kSampleLoss) != nullptr) return;
  config.stock_draws = find_stock_draws(config).axes;
  const Batch few = batch.map([](const at::Tensor& all) { return all.slice(0, 0, 2); });
  if (std::abs((loss_on(join({few, few})) / loss_on(few)) - 2) < 1e-6)
    refuse("the loss is a sum over the batch; return its mean, or one value a sample");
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

void vet_in_float64(TrainingConfig config) {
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
  vet_passes(config, model);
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
    vet_carried(config, model, given.ensemble);
    vet_batches(config);
    model.initialize(config, batch_of(config));
    vet_graph(config, model);

    vet_traits(config, model);
  }
  vet_in_float64(config);
}

}  // namespace lockstep
