#include "harness/torch/run/follow_trace.hpp"

#include "harness/core/trace/trace.hpp"
#include "harness/torch/train/jitter.hpp"
#include "harness/torch/train/operator_watch.hpp"
#include "harness/torch/train/records.hpp"

namespace lockstep {
namespace {

struct Leader {
  Trace trace;
  Variation variation;
  Record step;  ///< the one being taken
  Batch inputs;
};

/// Returns the jitter of the step, for its inputs.
Jitter load_state(Loop& loop, const Leader& leader) {
  Jitter jitter = Jitter::of_probe(loop.config.seed, loop.index, leader.variation);
  Tensors state;
  for (const auto& [key, tensor] :
       as_tensors_like(only(leader.trace.read(loop.index - 1).taken, holds_state), loop.state()))
    state.set(key, kind_of(key) == Kind::OptimizerState ? tensor : jitter.applied_to(tensor));
  loop.load(state);
  return jitter;
}

void take_inputs(Loop& loop, const std::shared_ptr<Leader>& leader) {
  loop.sample = [leader] { return leader->inputs["sample"]; };
  loop.draw.wrap([leader](const auto& draw, const at::Tensor& samples) {
    const at::Tensor rows = (leader->inputs["sample"] == samples.unsqueeze(1)).to(at::kByte).argmax(1);
    Batch batch;
    // The trace has widened masks and small integers, and the scenario's own batch tells their types.
    for (const auto& [name, own] : draw(samples))
      batch.set(name, leader->inputs[name].index_select(0, rows).to(own.options()));
    return batch;
  });
}

/// The record keeps the loop's own gradients.
void take_gradients(Loop& loop, const std::shared_ptr<Leader>& leader) {
  loop.update.wrap([&loop, leader](const auto& update) {
    Tensors own;
    OperatorWatch::unseen([&] {
      own = copy_of(gradients_of(loop.parameters));
      loop.load(as_tensors_like(only(leader->step, [](const std::string& key) { return key.starts_with("grad/"); }),
                                loop.state()));
    });
    update();
    OperatorWatch::unseen([&] { assign(gradients_of(loop.parameters), own); });
  });
}

void scale_loss(Loop& loop, double scale) {
  loop.backward.wrap([scale](const auto& backward, const at::Tensor& loss) { backward(loss * scale); });
  loop.clip.wrap([&loop, scale](const auto& clip) {
    for (const auto& [name, gradient] : gradients_of(loop.parameters)) gradient.div_(scale);
    clip();
  });
}

}  // namespace

void follow_trace(Loop& loop, const std::string& folder, const Variation& variation) {
  const auto leader = std::make_shared<Leader>(Leader{.trace = Trace(folder), .variation = variation});
  loop.between_steps.then([&loop, leader] {
    Jitter jitter = load_state(loop, *leader);
    leader->step = leader->trace.read(loop.index).taken;
    leader->inputs =
        as_tensors(leader->step.under("input/")).map([&](const at::Tensor& input) { return jitter.applied_to(input); });
  });
  loop.before_evaluation.then([&loop, leader] { load_state(loop, *leader); });
  take_inputs(loop, leader);
  if (!loop.config.has(Feature::FusesUpdate)) take_gradients(loop, leader);
  if (variation.loss_scale != 1) scale_loss(loop, variation.loss_scale);
}

}  // namespace lockstep
