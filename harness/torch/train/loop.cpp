#include "harness/torch/train/loop.hpp"

#include <ATen/ATen.h>
#include <torch/utils.h>

#include "harness/torch/train/stopwatch.hpp"

namespace lockstep {
namespace {

/// As in torch.nn.utils.clip_grad_norm_.
constexpr double kClipGuard = 1e-6;

void move_average(Tensors& average, const Tensors& parameters, double decay) {
  if (average.size() < parameters.size()) {
    Tensors whole = copy_of(parameters);
    whole.merge(average);
    average = std::move(whole);
  }
  at::_foreach_lerp_(average.values(), parameters.values(), 1 - decay);
}

}  // namespace

Loop::Loop(TrainingConfig settings) : config(std::move(settings)), loader(config) {
  const Recipe& recipe = config.scenario.recipe;
  make_model = [this](at::Device device) { return Model::build(config, device, config.seed); };
  build = [this] {
    model = make_model(config.device);
    parameters = model.parameters;
  };
  initialize = [this](const Batch& first) { model.initialize(config, first); };
  wrap_model = [] {};
  shard_model = [] {};
  make_optimizer = [this, &recipe] {
    const bool stacks = config.has(Feature::StacksMembers);
    optimizer = optimizer_of(recipe, parameters, stacks ? whole_.under("0.") : whole_, config.ensemble && !stacks,
                             new_optimizer);
  };

  between_steps = [] {};
  sample = [this] { return loader.samples(batches_taken, config.seed); };
  draw = [this](const at::Tensor& samples) { return loader.batch(batches_taken, samples); };
  weigh = [this](const Batch& batch) { return config.weight_of(batch); };
  zero_gradients = [this] {
    for (const auto& [name, parameter] : parameters) parameter.mutable_grad().reset();
  };
  differentiate = [this](const MicroBatch& micro_batch) {
    Pass pass = forward(micro_batch);
    backward_pass(micro_batch, pass);
    return pass;
  };
  forward = [this](const MicroBatch& micro_batch) {
    Pass pass;
    compute([&] {
      pass = lockstep::forward(config, *micro_batch.model, micro_batch.batch, micro_batch.options, micro_batch.weight);
    });
    return pass;
  };
  compute = [](const std::function<void()>& work) { work(); };
  backward_pass = [this](const MicroBatch&, const Pass& pass) { backward(pass.loss); };
  backward = [](const at::Tensor& loss) { loss.backward(); };
  carry = [this](const Tensors& rows) { carry_over(config, model, rows); };
  clip = [this, &recipe] {
    if (!recipe.clip_norm) return;
    norm_ = gradient_norm(gradients_of(parameters));
    const std::vector<at::Tensor> gradients = gradients_of(parameters).map(values_of).values();
    if (!gradients.empty()) at::_foreach_mul_(gradients, (*recipe.clip_norm / (norm_ + kClipGuard)).clamp_max(1));
  };
  gradient_norm = [this](const Tensors& gradients) {
    if (gradients.empty()) return at::zeros({}, at::TensorOptions(config.device).dtype(config.dtype()));
    return at::stack(at::_foreach_norm(gradients.map(values_of).values())).norm();
  };
  whole_loss = [](const at::Tensor& own) { return own; };
  schedule = [this, &recipe] { optimizer->schedule(recipe.schedule(index)); };
  update = [this] { optimizer->step(); };
  after_update = [this] {
    const std::vector<std::string> reshaped = model.after_update(config);
    if (reshaped.empty()) return;
    optimizer->forget(reshaped);
    average = without(average, reshaped);
  };
  update_average = [this, &recipe] {
    if (recipe.ema_decay) move_average(average, parameters, *recipe.ema_decay);
  };
  unpack = [](const Tensors& record) { return record; };
  place = [](Axis axis, const Key& key, const at::Tensor&) -> Placement {
    using enum Placement::Kind;
    if (key.kind == Kind::Loss) return {.kind = axis == Axis::Tensor ? Replicated : Partial};
    if (axis == Axis::Stage) return {.kind = Owned};
    if (key.kind < Kind::Loss) return {.kind = axis == Axis::Tensor ? Replicated : Sharded};
    // Gradients that differ between the ranks show in the state that they lead to.
    return {.kind = is_state(key.kind) ? Replicated : Owned};
  };
  unshard = [](const Tensors& record) { return record; };
  load = [this](const Tensors& values) { assign(unpack(loadable()), values); };
  before_evaluation = [] {};
  exported = [this] { return model; };
}

void Loop::start() {
  build();
  if (config.scenario.initialize) initialize(DataLoader(config).batch(0, loader.samples(0, config.seed)));
  if (has_factory(config.scenario.recipe) || !config.scenario.recipe.turns.empty())
    whole_ = model.parameters.map(
        [](const at::Tensor& own) { return stand_in_for(own).requires_grad_(own.requires_grad()); });
  wrap_model();
  shard_model();
  make_optimizer();
}

Pass Loop::evaluate_loss(const Batch& batch) {
  ForwardOptions options = ForwardOptions::of_step(config, noise_drawn);
  options.overrides = &overrides;
  options.turn = config.turn_of(index);
  zero_gradients();
  Pass pass = differentiate({.model = &model, .batch = batch, .options = options, .weight = weigh(batch)});
  pass.loss = pass.loss.detach();  // its graph would remember the shapes of parameters that grow

  const torch::NoGradGuard no_grad;
  optimizer->begin_turn(options.turn);
  coalesce_gradients(parameters);
  clip();
  return pass;
}

Loop::Taken Loop::take_step() {
  Taken taken{.batch = draw(sample())};
  taken.pass = evaluate_loss(taken.batch);
  taken.norm = norm_;
  if (!config.timed) taken.gradients = gradients_of(parameters);

  const torch::NoGradGuard no_grad;
  if (optimizer->is_opaque()) {
    optimizer->closure = evaluations_.closure_for(parameters, whole_loss(taken.pass.loss),
                                                  [&] { return whole_loss(evaluate_loss(taken.batch).loss); });
  }
  schedule();
  update();
  if (!config.scenario.carried.empty()) carry(take_carried(taken.pass));
  after_update();
  update_average();
  ++index;
  ++batches_taken;
  ++noise_drawn;
  return taken;
}

Tensors Loop::state() const {
  Tensors state;
  state.merge(parameters, "param/");
  state.merge(model.buffers, "buffer/");
  state.merge(optimizer->state(), "optim/");
  state.merge(evaluations_.kept(), "optim/");
  state.merge(average, "ema/");
  return state;
}

Tensors Loop::loadable() const {
  Tensors all = state();
  all.merge(gradients_of(parameters), "grad/");
  return all;
}

Tensors Loop::enter() {
  between_steps();
  return unpack(state());
}

Tensors Loop::step() {
  const Taken taken = take_step();
  Tensors record;
  record.merge(taken.batch, "input/");
  record.merge(taken.pass.rows);
  record.set("loss", taken.pass.loss);
  record.merge(taken.gradients, "grad/");
  if (taken.norm.defined()) record.set("grad_norm", taken.norm);
  record.set("lr", optimizer->rates());
  record.merge(state());
  return unpack(record);
}

Tensors Loop::evaluate() {
  before_evaluation();
  const Batch batch = loader.batch(index, loader.samples(index, config.seed));
  const Model modules = exported();
  Tensors means;
  means.merge(average, "ema/");
  Tensors results = evaluate_with(config, modules, unshard(unpack(means)).under("ema/"), batch, index);
  results.merge(modules.parameters, "export/");
  return results;
}

double Loop::train(std::int64_t steps) {
  return seconds_of(config, [&] {
    for (std::int64_t step = 0; step < steps; ++step) {
      between_steps();
      take_step();
    }
  });
}

}  // namespace lockstep
