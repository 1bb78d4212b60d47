#include "modes/pipeline.hpp"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "harness/torch/train/registry.hpp"
#include "modes/flat_shards.hpp"
#include "modes/ranks.hpp"

namespace lockstep {
namespace {

constexpr std::int64_t kPipelineMicroBatches = 4;

/// The other stages' parameters keep their shapes and lose their memory.
void keep_own_stage(Loop& loop, const Stages& stages, int stage) {
  const auto own_of = [&](const Tensors& tensors) {
    Tensors own;
    for (const auto& [name, tensor] : tensors) {
      if (std::ranges::count(stages.holders[name], stage) > 0) own.set(name, tensor);
    }
    return own;
  };
  const Tensors all = std::exchange(loop.model.parameters, own_of(loop.model.parameters));
  for (const auto& [name, parameter] : all) {
    if (loop.model.parameters.find(name) == nullptr) parameter.set_data(stand_in_for(parameter));
  }
  loop.parameters = loop.model.parameters;
  loop.model.buffers = own_of(loop.model.buffers);
}

StageLinks links_of(const Loop& loop, const Stages& stages, const Group& group) {
  StageLinks links{&group, loop.config.device, loop.config.dtype()};
  if (group.rank() > 0) links.first = stages.boundaries[group.rank() - 1];
  if (group.rank() + 1 < group.size()) links.last = stages.boundaries[group.rank()];
  return links;
}

Pass run_schedule(Loop& loop, Pipeline& mode, const Group& group, const MicroBatch& whole) {
  const StageLinks links = links_of(loop, mode.stages, group);
  std::deque<Pipeline::InFlight> in_flight;
  std::vector<Pass> passes;
  // NCCL wants two neighbours to send and receive in one order. The stage before sends its next activation before it
  // asks for a gradient, so that is taken first here too.
  std::unique_ptr<StagePass> owing;
  const auto send_gradient = [&] {
    if (owing) std::exchange(owing, nullptr)->send_gradient();
  };
  const auto backward = [&] {
    send_gradient();
    Pipeline::InFlight oldest = mode.next_backward(in_flight);
    loop.backward_pass(oldest.micro_batch, oldest.pass);
    owing = std::move(oldest.stage);
  };
  for (const Batch& batch : split(whole.batch, kPipelineMicroBatches)) {
    Pipeline::InFlight next{.micro_batch = whole, .stage = std::make_unique<StagePass>(links)};
    send_gradient();
    next.micro_batch.batch = batch;
    next.micro_batch.last = whole.last && std::ssize(passes) + 1 == kPipelineMicroBatches;
    {
      mode.running = next.stage.get();
      const auto leave = c10::make_scope_exit([&] { mode.running = nullptr; });
      next.pass = loop.forward(next.micro_batch);
    }
    passes.push_back(next.pass);
    in_flight.push_back(std::move(next));
    // Its first gradient comes back when each later stage has had one micro-batch.
    if (std::ssize(in_flight) == group.size() - group.rank()) backward();
  }
  while (!in_flight.empty()) backward();
  send_gradient();
  group.finish_sending();
  if (whole.last) mode.sum_tied_gradients();
  return join(passes);
}

void sum_tied_gradients(const Loop& loop, const Stages& stages, const Group& group) {
  for (const auto& [name, parameter] : loop.parameters) {
    if (stages.holders[name].size() == 1 || !parameter.requires_grad()) continue;
    const Group& holders = group.among(stages.holders[name]);
    at::Tensor& gradient = parameter.mutable_grad();
    if (used_on_any_rank({{name, gradient.defined()}}, holders).empty()) continue;
    gradient =
        gradient.defined() ? gradient.to_dense().contiguous() : at::zeros_like(parameter, at::MemoryFormat::Contiguous);
    holders.all_reduce(gradient);
  }
}

void install_pipeline(Loop& loop) {
  install_ranks(loop);
  export_by_gathering(loop);
  const Group& group = group_along(loop.config, Axis::Stage);
  Pipeline& mode = loop.part<Pipeline>();
  mode.next_backward = [](std::deque<Pipeline::InFlight>& in_flight) {
    Pipeline::InFlight oldest = std::move(in_flight.front());
    in_flight.pop_front();
    return oldest;
  };
  mode.sum_tied_gradients = [&] { sum_tied_gradients(loop, mode.stages, group); };
  mode.counts = [&](const std::string& name) { return mode.stages.holders[name].front() == group.rank(); };
  mode.global_norm = [&](const at::Tensor& own) { return joint_norm(own, group); };

  loop.wrap_model.then(
      [&] { mode.stages = Stages::of(loop.model, Segments::of(loop.config, loop.model), group.size()).value(); });
  loop.shard_model.then([&] { keep_own_stage(loop, mode.stages, group.rank()); });
  loop.differentiate = [&](const MicroBatch& whole) { return run_schedule(loop, mode, group, whole); };
  loop.forward.wrap([&](const auto& forward, const MicroBatch& micro_batch) {
    return mode.running->forward([&] { return forward(micro_batch); });
  });
  loop.overrides.region = [&mode, inner = loop.overrides.region](const at::Tensor& x, const Context::Region& work,
                                                                 Context& context) {
    const auto run = [&](const at::Tensor& input) {
      return inner ? inner(input, work, context) : work(input, context);
    };
    return mode.running != nullptr ? mode.running->region(x, context, run) : run(x);
  };
  loop.gradient_norm.wrap([&](const auto& norm, const Tensors& gradients) {
    Tensors counted;
    for (const auto& [name, gradient] : gradients) {
      if (mode.counts(name)) counted.set(name, gradient);
    }
    return mode.global_norm(norm(counted));
  });
}

void declare_pipeline(TrainingConfig& config) {
  config.micro_batches *= kPipelineMicroBatches;
  if (config.scenario.has.batch_norm) config.contract.batch_norm_micro_batches = config.micro_batches;
}

SkipReason needs_of_pipeline(const TrainingConfig& config) {
  if (config.scenario.has.inner_backward) return "its forward pass calls autograd, which does not reach over stages";
  if (!config.scenario.has.regions) return "it marks no regions (has.regions)";
  if (config.ensemble) return "the members of an ensemble do not feed each other";
  if (config.scenario.after_update) return "its after_update needs the whole model, which no stage has";
  if (config.has(Feature::ReadsGradients)) return "the other mode reads whole gradients, which no rank has";
  if (config.has(Feature::ReplacesForward))
    return "the stages are found in the scenario's forward pass, which the other mode replaces";
  return std::nullopt;
}

SkipReason needs_of_the_stages(const TrainingConfig& config) {
  const Model model = Model::build(config, config.device, config.seed);
  DataLoader loader(config);
  model.initialize(config, loader.batch(0, loader.samples(0, config.seed)));
  const Segments segments = Segments::of(config, model);
  if (!segments.steady) return "the number of its regions changes from step to step";
  std::int64_t most = config.mesh.at(Axis::Stage);
  while (most > 1 && !Stages::of(model, segments, most)) --most;
  if (most == config.mesh.at(Axis::Stage)) return std::nullopt;
  if (most == 1) return "it cannot be divided at a region: other tensors than the region's own pass by each";
  return fmt::format("its regions make at most {} stages; use fewer --replicas", most);
}

const bool kHasPipeline = add_mode({.name = "pipeline",
                                    .reach = Reach::Passes,
                                    .features = {Feature::Stages},
                                    .needs = needs_of_pipeline,
                                    .needs_of_the_model = needs_of_the_stages,
                                    .replicas = Replicas::Processes,
                                    .axis = Axis::Stage,
                                    .declare = declare_pipeline,
                                    .install = install_pipeline});

}  // namespace
}  // namespace lockstep
