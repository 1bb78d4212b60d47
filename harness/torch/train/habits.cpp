#include "harness/torch/train/habits.hpp"

#include <fmt/format.h>

#include "harness/torch/train/data_loader.hpp"
#include "harness/torch/train/kept_generator.hpp"
#include "harness/torch/train/operator_watch.hpp"
#include "harness/torch/train/optimizer.hpp"
#include "harness/torch/train/pass.hpp"

namespace lockstep {
namespace {

/// Each has two samples, so that an expert which not every sample needs is idle in some.
constexpr std::int64_t kTrialSteps = 5;

/// LibTorch's tag also marks operators that know their shape beforehand when they are called in a certain way.
bool shapes_by_data(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  if (!op.hasTag(at::Tag::dynamic_output_shape)) return false;
  const auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  if (const auto size = op.schema().argumentIndexWithName("output_size")) return arguments[*size].isNone();
  if (op.schema().name() != "aten::index") return true;
  bool masks = false;
  for_each_tensor(arguments[1], [&](const at::Tensor& index) { masks = masks || index.scalar_type() == at::kBool; });
  return masks;
}

}  // namespace

Habits habits_of(const TrainingConfig& given) {
  const KeptGenerator generator(given.device);
  TrainingConfig config = given;
  config.members = 1;
  config.ensemble = config.timed = false;
  const Model model = Model::build(config, config.device, config.seed);
  DataLoader loader(config);
  model.initialize(config, loader.batch(0, loader.samples(0, config.seed)));

  Habits habits;
  const auto optimizer = optimizer_of(config.scenario.recipe, model.parameters, {}, /*numbered=*/false);
  habits.opaque_optimizer = optimizer->is_opaque();
  habits.saves_optimizer = !habits.opaque_optimizer || !optimizer->save().empty();

  detail::Overrides noting;
  noting.all_gather = [&](const at::Tensor& x) {
    habits.gathers = true;
    return x;
  };
  if (config.has(Feature::RecomputesRegions)) {
    noting.region = [&](const at::Tensor& x, const Context::Region& region, Context& context) {
      Context apart = context;
      habits.trains_in_regions = habits.trains_in_regions || region(x.detach().clone(), apart).requires_grad();
      return region(x, context);
    };
  }
  const auto note_shapes = [&](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    if (shapes_by_data(op, stack)) habits.shapes_by_data = op.schema().name();
    op.callBoxed(stack);
  };
  const auto shapes = [&] {
    return model.saved().map([](const at::Tensor& one) { return one.sizes().vec(); }).values();
  };
  const auto first_shapes = shapes();
  const std::size_t turns = config.scenario.recipe.turns.size();
  for (std::int64_t step = 0; step < std::max<std::int64_t>(kTrialSteps, static_cast<std::int64_t>(turns)); ++step) {
    ForwardOptions options = ForwardOptions::of_step(config, step);
    options.overrides = &noting;
    options.turn = turns > 0 ? step % turns : 0;
    const Batch batch = loader.batch(step, loader.samples(step, config.seed).slice(0, 0, 2));
    for (const auto& [name, parameter] : model.parameters) parameter.mutable_grad().reset();
    std::optional<OperatorWatch> watch;
    if (config.has(Feature::CapturesGraph)) watch.emplace(note_shapes, OperatorWatch::Depth::Kernels);
    const at::Tensor loss = forward_member(config, *model.members.front(), batch, options).loss;
    watch.reset();
    if (loss.requires_grad()) loss.backward();
    for (const auto& [name, parameter] : model.parameters) {
      habits.unused_parameters = habits.unused_parameters || (parameter.requires_grad() && !parameter.grad().defined());
      if (parameter.grad().defined() && parameter.grad().is_sparse()) habits.sparse.insert(name);
    }
    model.after_update(config);
    habits.grows = habits.grows || shapes() != first_shapes;
  }
  return habits;
}

std::optional<std::string> why_unfit(const TrainingConfig& config, const Habits& habits) {
  const bool stacks = config.has(Feature::StacksMembers);
  const bool graph = config.has(Feature::CapturesGraph);
  const bool reshapes = config.has(Feature::LaysOutWeights) || config.mesh.contains(Axis::Tensor);
  if (habits.gathers &&
      (config.micro_batches > 1 || (config.replicas > 1 && !config.distributed) || config.has(Feature::ReadsGradients)))
    return "its loss gathers the whole batch, which this mode's micro-batches or threads do not share";
  if (habits.gathers && config.contract != Contract{})
    return "its loss gathers the whole batch, while batch norm would see each shard alone; use ddp-sync-bn";
  if (habits.grows && (reshapes || graph)) return "its parameters grow, and this mode lays them out once";
  if (habits.opaque_optimizer && (reshapes || graph || config.has(Feature::Stages) || config.has(Feature::ScalesLoss)))
    return "its optimizer may need whole tensors or evaluate the loss again, which this mode does not allow for";
  if (!habits.saves_optimizer && config.has(Feature::Checkpoints)) return "its optimizer has no save and load";
  if (!habits.sparse.empty() && (stacks || graph || (config.has(Feature::Reducer) && !config.device.is_cpu())))
    return fmt::format("'{}' gets a sparse gradient, for which LibTorch has no kernel in this mode",
                       *habits.sparse.begin());
  if (habits.unused_parameters && habits.trains_in_regions && config.has(Feature::Reducer) &&
      !config.has(Feature::ShardsWeights))
    return "some of its parameters are idle at times, and c10d's Reducer cannot tell those from a recomputed region's";
  if (habits.draws_on_host && (stacks || graph))
    return fmt::format("{} is given its noise sample by sample, which this mode does not allow; draw from the Context",
                       *habits.draws_on_host);
  if (habits.shapes_by_data && graph)
    return fmt::format("{} gives a shape that depends on the data, which a graph cannot hold", *habits.shapes_by_data);
  if (!config.scenario.carried.empty() && (graph || config.has(Feature::Stages)))
    return "it carries state from step to step, which this mode does not hand on";
  return std::nullopt;
}

}  // namespace lockstep
