#include "harness/torch/train/loop.hpp"

#include <ATen/ATen.h>
#include <torch/utils.h>

#include "harness/torch/train/stopwatch.hpp"

namespace lockstep {
namespace {

/// As in torch.nn.utils.clip_grad_norm_.
constexpr double kClipGuard = 1e-6;

void move_average(Tensors& average, const Tensors& parameters, double decay) {
  if (average.empty()) {
    average = copy_of(parameters);
  } else {
    at::_foreach_lerp_(average.values(), parameters.values(), 1 - decay);
  }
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
  make_optimizer = [this, &recipe] { optimizer = plain_optimizer(recipe, parameters); };

  between_steps = [] {};
  sample = [this] { return loader.samples(batches_taken, config.seed); };
  draw = [this](const at::Tensor& samples) { return loader.batch(batches_taken, samples); };
  weigh = [this](const Batch& batch) { return config.weight_of(batch); };
  zero_gradients = [this] {
    for (const auto& [name, parameter] : parameters) parameter.mutable_grad().reset();
  };
  differentiate = [this](const MicroBatch& micro_batch) {
    Pass pass = forward(micro_batch);
    backward(pass.loss);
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
  backward = [](const at::Tensor& loss) { loss.backward(); };
  clip = [this, &recipe] {
    if (!recipe.clip_norm) return;
    norm_ = gradient_norm();
    const std::vector<at::Tensor> gradients = gradients_of(parameters).values();
    if (!gradients.empty()) at::_foreach_mul_(gradients, (*recipe.clip_norm / (norm_ + kClipGuard)).clamp_max(1));
  };
  gradient_norm = [this] {
    const std::vector<at::Tensor> gradients = gradients_of(parameters).values();
    return gradients.empty() ? at::zeros({}, config.dtype()) : at::stack(at::_foreach_norm(gradients)).norm();
  };
  schedule = [this, &recipe] { optimizer->schedule(recipe.schedule(index)); };
  update = [this] { optimizer->step(); };
  update_average = [this, &recipe] {
    if (recipe.ema_decay) move_average(average, parameters, *recipe.ema_decay);
  };
  unpack = [](const Tensors& record) { return record; };
  place = [this](const Key& key, const at::Tensor&) -> Placement {
    if (key.kind < Kind::Loss) return {.kind = Placement::Kind::Sharded};
    if (key.kind == Kind::Cut && config.splits_batch) return {.kind = Placement::Kind::Sharded};
    if (key.kind == Kind::Loss) return {.kind = Placement::Kind::Partial};
    // Gradients that differ between the ranks show in the state that they lead to.
    return {.kind = is_state(key.kind) ? Placement::Kind::Replicated : Placement::Kind::Owned};
  };
  unshard = [](const Tensors& record) { return record; };
  load = [this](const Tensors& values) { assign(unpack(loadable()), values); };
  before_evaluation = [] {};
  exported = [this] { return model; };
}

void Loop::start() {
  build();
  if (config.scenario.initialize) initialize(DataLoader(config).batch(0, loader.samples(0, config.seed)));
  wrap_model();
  make_optimizer();
}

Loop::Taken Loop::take_step() {
  Taken taken{.batch = draw(sample())};
  ForwardOptions options = ForwardOptions::of_step(config, noise_drawn);
  options.overrides = &overrides;
  zero_gradients();
  taken.pass = differentiate({.model = &model, .batch = taken.batch, .options = options, .weight = weigh(taken.batch)});

  const torch::NoGradGuard no_grad;
  clip();
  schedule();
  update();
  model.after_update(config);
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
  state.merge(optimizer->slots(), "optim/");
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
  record.merge(gradients_of(parameters), "grad/");
  if (norm_.defined()) record.set("grad_norm", norm_);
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
