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
  make_model = [this](at::Device device) { return Model::build(job, device, job.seed); };
  build = [this] {
    model = make_model(job.device);
    parameters = model.parameters;
  };
  initialize = [this](const Batch& first) { model.initialize(job, first); };
  wrap_model = [] {};
  make_optimizer = [this, &recipe] { optimizer = plain_optimizer(recipe, parameters); };

  between_steps = [] {};
  sample = [this] { return feed.samples(batches_taken, job.seed); };
  draw = [this](const at::Tensor& samples) { return feed.batch(batches_taken, samples); };
  weigh = [this](const Batch& batch) { return job.weight_of(batch); };
  zero_gradients = [this] {
    for (const auto& [name, parameter] : parameters) parameter.mutable_grad().reset();
  };
  differentiate = [this](const Piece& piece) {
    Pass pass = forward(piece);
    backward(pass.loss);
    return pass;
  };
  forward = [this](const Piece& piece) {
    Pass pass;
    compute([&] { pass = lockstep::forward(job, *piece.model, piece.batch, piece.occasion, piece.weight); });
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
    return gradients.empty() ? at::zeros({}, job.dtype()) : at::stack(at::_foreach_norm(gradients)).norm();
  };
  schedule = [this, &recipe] { optimizer->schedule(recipe.schedule(index)); };
  update = [this] { optimizer->step(); };
  update_average = [this, &recipe] {
    if (recipe.ema_decay) move_average(average, parameters, *recipe.ema_decay);
  };
  unpack = [](const Tensors& record) { return record; };
  load = [this](const Tensors& values) { assign(unpack(state()), values); };
  exported = [this] { return model; };
}

void Loop::start() {
  build();
  if (job.scenario.initialize) initialize(Feed(job).batch(0, feed.samples(0, job.seed)));
  wrap_model();
  make_optimizer();
}

Loop::Taken Loop::take_step() {
  Taken taken{.batch = draw(sample())};
  Occasion occasion = Occasion::of_step(job, noise_drawn);
  occasion.means = &means;
  zero_gradients();
  taken.pass =
      differentiate({.model = &model, .batch = taken.batch, .occasion = occasion, .weight = weigh(taken.batch)});

  const torch::NoGradGuard no_grad;
  clip();
  schedule();
  update();
  model.after_update(job);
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
  const Batch batch = feed.batch(index, feed.samples(index, job.seed));
  const Model modules = exported();
  Tensors results = evaluate_with(job, modules, unpack(state()).under("ema/"), batch, index);
  results.merge(modules.parameters, "export/");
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
