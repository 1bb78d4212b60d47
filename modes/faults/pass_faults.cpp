#include "modes/checkpoint.hpp"
#include "modes/faults/alter_micro_batch.hpp"
#include "modes/faults/needs.hpp"

namespace lockstep {
namespace {

void weigh_micro_batches_equally(const TrainingConfig& config, MicroBatch& micro_batch) {
  micro_batch.weight =
      config.weight_of(micro_batch.batch) * static_cast<double>(config.micro_batches * config.shards());
}

void zero_before_each(Loop& loop) {
  loop.forward.wrap([&loop](const auto& forward, const MicroBatch& micro_batch) {
    const Tensors& trained = loop.config.has(Feature::StacksMembers) ? loop.parameters : micro_batch.model->parameters;
    for (const auto& [name, parameter] : trained) parameter.mutable_grad().reset();
    return forward(micro_batch);
  });
}

void average_after_each(Loop& loop) {
  loop.forward.wrap([&loop](const auto& forward, const MicroBatch& micro_batch) {
    if (!micro_batch.last) {
      const at::NoGradGuard no_grad;
      loop.update_average();
    }
    return forward(micro_batch);
  });
}

void keep_drawing(Loop& loop) {
  loop.part<Checkpoint>().rewind = [](const Context&, const Context& after) { return after; };
}

const bool kHasPassFaults = add_faults({
    {.name = "mean-of-token-means",
     .summary = "micro-batches with unequal numbers of tokens weigh the same (verl-project/verl#5625)",
     .shown_on = "transformer/accumulate",
     .causes = {Cause::GradientDiffers, Cause::ForwardDiffers},
     .needs = needs::both(needs::mode("accumulate"),
                          needs::that([](const TrainingConfig& config) { return !!config.scenario.weight; },
                                      "a scenario whose samples weigh differently")),
     .inject = alter_micro_batch(weigh_micro_batches_equally)},
    {.name = "zero-grad-every-micro-batch",
     .summary = "only the last micro-batch reaches the optimizer (pytorch/torchtitan#3575)",
     .shown_on = "transformer/accumulate",
     .causes = {Cause::GradientDiffers},
     .needs = needs::mode("accumulate"),
     .inject = zero_before_each},
    {.name = "micro-loss-not-divided",
     .summary = "the micro-batches' mean gradients add up (verl-project/verl#3332)",
     .shown_on = "vgg16/accumulate",
     .causes = {Cause::GradientScale},
     .needs = needs::mode("accumulate"),
     .inject = alter_micro_batch([](const TrainingConfig& config, MicroBatch& micro_batch) {
       micro_batch.weight /= static_cast<double>(config.micro_batches);
     })},
    {.name = "ema-every-micro-batch",
     .summary = "the EMA decays once for each micro-batch (SWivid/F5-TTS#631)",
     .shown_on = "transformer/accumulate",
     .causes = {Cause::StaleState},
     .needs = needs::both(needs::both(needs::mode("accumulate"), needs::ema()),
                          needs::that([](const TrainingConfig& config) { return !config.has(Feature::ReplicaThreads); },
                                      "one thread a model")),
     .inject = average_after_each},
    {.name = "recompute-redraws-dropout",
     .summary = "a recomputation draws another mask (allenai/OLMo-core#828)",
     .shown_on = "transformer/checkpoint",
     .causes = {Cause::RandomStream, Cause::GradientDiffers},
     .needs = needs::both(needs::mode("checkpoint"), needs::noise()),
     .inject = keep_drawing},

    {.name = "channels-last-layout",
     .summary = "another memory layout takes other kernels (pytorch/pytorch#72512)",
     .shown_on = "vgg16-bn/channels-last",
     .needs = needs::mode("channels-last")},
    {.name = "fused-attention-kernel",
     .summary = "the fused kernel adds the terms of attention in another order (pytorch/pytorch#119188)",
     .shown_on = "transformer/fused-attention",
     .needs = needs::mode("fused-attention")},
});

}  // namespace
}  // namespace lockstep
