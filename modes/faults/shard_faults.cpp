// Faults and harmless changes that fit several modes: they touch only how a piece of the batch is run.

#include <random>

#include "harness/train/thread_count.hpp"
#include "modes/faults/alter_piece.hpp"
#include "modes/faults/needs.hpp"

namespace lockstep {
namespace {

void use_three_threads(Loop& loop) {
  loop.forward.wrap([](const auto& forward, const Piece& piece) {
    const ThreadCount threads(3);
    return forward(piece);
  });
}

const bool kHasShardFaults = add_faults({
    {.name = "gradients-summed",
     .summary = "the replicas' mean gradients are added",
     .shown_on = "vgg16/data-parallel",
     .causes = {Cause::GradientScale},
     .needs = needs::replicas(),
     .inject = alter_piece([](const Job& job, Piece& piece) {
       piece.weight = job.weight_of(piece.batch) * static_cast<double>(job.micro_batches);
     })},
    {.name = "shard-losses-divided-twice",
     .summary = "losses that are divided by the whole batch are averaged again (huggingface/transformers#37474)",
     .shown_on = "vgg16/data-parallel",
     .causes = {Cause::GradientScale},
     .needs = needs::replicas(),
     .inject = alter_piece([](const Job& job, Piece& piece) { piece.weight *= static_cast<double>(job.replicas); })},
    {.name = "unseeded-noise",
     .summary = "noise comes from a generator that the seed does not reach",
     .shown_on = "vgg16/data-parallel",
     .causes = {Cause::NotRepeatable},
     .needs = needs::both(needs::any_mode(), needs::noise()),
     .inject = alter_piece([](const Job&, Piece& piece) {
       piece.occasion.stream = piece.occasion.stream + static_cast<std::int64_t>(std::random_device()());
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
         needs::both(needs::any_mode(), needs::that([](const Job& job) { return job.replicas == 1; }, "one replica")),
     .inject = use_three_threads,
     .replicas = 1},
    {.name = "batch-norm-per-replica",
     .summary = "each replica normalises its own shard, as documented (pytorch/pytorch#5778)",
     .shown_on = "vgg16-bn/data-parallel",
     .needs = needs::both(needs::replicas(), needs::batch_norm())},
});

}  // namespace
}  // namespace lockstep
