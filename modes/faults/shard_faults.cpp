// Faults and harmless changes that fit several modes: they touch only how a micro-batch is run.

#include <random>

#include "harness/torch/train/thread_count.hpp"
#include "modes/faults/alter_micro_batch.hpp"
#include "modes/faults/needs.hpp"

namespace lockstep {
namespace {

void use_three_threads(Loop& loop) {
  loop.forward.wrap([](const auto& forward, const MicroBatch& micro_batch) {
    const ThreadCount threads(3);
    return forward(micro_batch);
  });
}

const bool kHasShardFaults = add_faults({
    {.name = "gradients-summed",
     .summary = "the replicas' mean gradients are added",
     .shown_on = "vgg16/data-parallel",
     .causes = {Cause::GradientScale},
     .needs = needs::replicas(),
     .inject = alter_micro_batch([](const TrainingConfig& config, MicroBatch& micro_batch) {
       micro_batch.weight = config.weight_of(micro_batch.batch) * static_cast<double>(config.micro_batches);
     })},
    {.name = "shard-losses-divided-twice",
     .summary = "losses that are divided by the whole batch are averaged again (huggingface/transformers#37474)",
     .shown_on = "vgg16/data-parallel",
     .causes = {Cause::GradientScale},
     .needs = needs::replicas(),
     .inject = alter_micro_batch([](const TrainingConfig& config, MicroBatch& micro_batch) {
       micro_batch.weight *= static_cast<double>(config.shards());
     })},
    {.name = "unseeded-noise",
     .summary = "noise comes from a generator that the seed does not reach",
     .shown_on = "vgg16/data-parallel",
     .causes = {Cause::NotRepeatable},
     .needs = needs::both(needs::any_mode(), needs::noise()),
     .inject = alter_micro_batch([](const TrainingConfig&, MicroBatch& micro_batch) {
       micro_batch.options.stream = micro_batch.options.stream + static_cast<std::int64_t>(std::random_device()());
     })},

    {.name = "even-shards",
     .summary = "the batch is split evenly over replicas (pytorch/pytorch#14007)",
     .shown_on = "vgg16/data-parallel",
     .needs = needs::replicas(),
     .replicas = 2},
    {.name = "uneven-shards",
     .summary = "the batch is split unevenly over replicas (pytorch/pytorch#14007)",
     .shown_on = "flow/data-parallel",
     .needs = needs::replicas(),
     .replicas = 5},
    {.name = "one-sample-shards",
     .summary = "another batch size takes another matrix kernel (pytorch/pytorch#136338)",
     .shown_on = "vgg16/data-parallel",
     .needs = needs::replicas(),
     .batch = 4,
     .replicas = 4},
    {.name = "other-thread-count",
     .summary = "another number of threads splits each reduction another way (pytorch/pytorch#88718)",
     .shown_on = "resnet50/data-parallel",
     .needs =
         needs::both(needs::any_mode(),
                     needs::that([](const TrainingConfig& config) { return config.replicas == 1; }, "one replica")),
     .inject = use_three_threads,
     .replicas = 1},
    {.name = "batch-norm-per-replica",
     .summary = "each replica normalises its own shard, as documented (pytorch/pytorch#5778)",
     .shown_on = "vgg16-bn/data-parallel",
     .needs = needs::both(needs::replicas(), needs::batch_norm())},
});

}  // namespace
}  // namespace lockstep
