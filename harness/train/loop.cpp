#include "harness/train/loop.hpp"

#include <ATen/ATen.h>
#include <torch/utils.h>

#include "harness/train/stopwatch.hpp"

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

Loop::Loop(Job settings) : job(std::move(settings)), feed(job) {
  const Recipe& recipe = job.scenario.recipe;
  build = [this] {
    model = Model::build(job, job.device, job.seed);
    parameters = model.parameters;
  };
  initialize = [this](const Batch& first) { model.initialize(job, first); };
  wrap_model = [] {};
  make_optimizer = [this, &recipe] { optimizer = std::make_unique<Optimizer>(recipe, parameters); };

  between_steps = [] {};
  sample = [this] { return feed.samples(index, job.seed); };
  zero_gradients = [this] {
    for (const auto& [name, parameter] : parameters) parameter.mutable_grad().reset();
  };
  differentiate = [this](const Piece& piece) {
    Pass pass = forward(piece);
    backward(pass.loss);
    return pass;
  };
  forward = [this](const Piece& piece) {
    return lockstep::forward(job, *piece.model, piece.batch, piece.occasion, piece.weight);
  };
  backward = [](const at::Tensor& loss) { loss.backward(); };
  gradient_norm = [this] {
    const std::vector<at::Tensor> gradients = gradients_of(parameters).values();
    return gradients.empty() ? at::zeros({}, job.dtype()) : at::stack(at::_foreach_norm(gradients)).norm();
  };
  schedule = [this, &recipe] { optimizer->schedule(recipe.schedule(index)); };
  update = [this] { optimizer->step(); };
  update_average = [this, &recipe] {
    if (recipe.ema_decay) move_average(average, parameters, *recipe.ema_decay);
  };
  unpack = [](const Tensors& record) { return record; };
}

void Loop::start() {
  build();
  if (job.scenario.initialize) initialize(Feed(job).batch(0, feed.samples(0, job.seed)));
  wrap_model();
  make_optimizer();
}

Loop::Taken Loop::take_step() {
  Taken taken{.batch = feed.batch(index, sample())};
  zero_gradients();
  taken.pass = differentiate({.model = &model,
                              .batch = taken.batch,
                              .occasion = Occasion::of_step(job, index),
                              .weight = static_cast<double>(feed.samples(index, job.seed).size(0))});

  const torch::NoGradGuard no_grad;
  if (const auto limit = job.scenario.recipe.clip_norm) {
    taken.norm = gradient_norm();
    const std::vector<at::Tensor> gradients = gradients_of(parameters).values();
    if (!gradients.empty()) at::_foreach_mul_(gradients, (*limit / (taken.norm + kClipGuard)).clamp_max(1));
  }
  schedule();
  update();
  model.after_update(job);
  update_average();
  ++index;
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
  if (taken.norm.defined()) record.set("grad_norm", taken.norm);
  record.set("lr", optimizer->rates());
  record.merge(state());
  return unpack(record);
}

Tensors Loop::evaluate() {
  const Batch batch = feed.batch(index, feed.samples(index, job.seed));
  Tensors results = evaluate_with(job, model, unpack(state()).under("ema/"), batch, index);
  results.merge(model.parameters, "export/");
  return results;
}

double Loop::train(std::int64_t steps) {
  return seconds_of(job, [&] {
    for (std::int64_t step = 0; step < steps; ++step) {
      between_steps();
      take_step();
    }
  });
}

}  // namespace lockstep
