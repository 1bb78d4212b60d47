#include "modes/ddp.hpp"
#include "modes/faults/needs.hpp"
#include "modes/sharded_optimizer.hpp"
#include "modes/sync_batch_norm.hpp"

namespace lockstep {
namespace {

/// The first step whose shards are unequal.
constexpr std::int64_t kShortBatch = DataLoader::kStepsPerEpoch - 1;

/// With one seed for all, the nth sample of every rank gets the noise of rank 0's nth.
void share_noise(Loop& loop) {
  loop.forward.wrap([&loop](const auto& forward, MicroBatch micro_batch) {
    const at::Tensor first = loop.loader.samples(loop.index, loop.config.seed).narrow(0, 0, rows_of(micro_batch.batch));
    micro_batch.batch.set("sample", first.to(micro_batch.batch["sample"].device()));
    return forward(micro_batch);
  });
}

void shuffle_per_rank(Loop& loop) {
  loop.sample = [&loop, &group = *loop.config.group] {
    return loop.loader.samples(loop.index, loop.config.seed - group.rank());
  };
}

at::Tensor equal_shares(const at::Tensor& counts) { return at::ones_like(counts) / counts.numel(); }

/// A multi-tensor kernel that launches when it reaches the end of its last tensor, which an empty one has none of.
void skip_after_empty_tensor(Loop& loop) {
  loop.part<ShardedOptimizer>().update_slice.wrap([&loop](const auto& update) {
    if (loop.parameters.values().back().numel() > 0) update();
  });
}

void build_own_weights(Loop& loop) {
  loop.build = [&loop] {
    loop.model = Model::build(loop.config, loop.config.device, loop.config.seed - loop.config.group->rank());
    loop.parameters = loop.model.parameters;
  };
}

Needs ranks() {
  return needs::both(
      needs::that([](const TrainingConfig& config) { return config.distributed; }, "a mode with one process a rank"),
      needs::replicas());
}

Needs reducer() {
  return needs::both(needs::that(
                         [](const TrainingConfig& config) {
                           return config.has(Feature::Reducer) && !config.has(Feature::ShardsWeights);
                         },
                         "the mode ddp or ddp-sync-bn"),
                     needs::replicas());
}

Needs unequal_synchronised_shards() {
  const auto unequal = [](const TrainingConfig& config) {
    return config.batch % config.replicas != 0 ||
           DataLoader(config).samples(kShortBatch, config.seed).size(0) % config.replicas != 0;
  };
  return needs::both(needs::mode("ddp-sync-bn"), needs::that(unequal, "shards of unequal size"));
}

Needs sharded() { return needs::both(needs::mode("sharded-optimizer"), needs::replicas()); }

const bool kHasDistributedFaults = add_faults({
    {.name = "ddp-wrapper-bypassed",
     .summary = "the reducer is never armed, so each rank steps on its own gradient (jingyaogong/minimind#854)",
     .shown_on = "vgg16/ddp",
     .causes = {Cause::ReplicasDiffer, Cause::GradientDiffers},
     .needs = reducer(),
     .inject = [](Loop& loop) { loop.part<Ddp>().arm = [](const at::Tensor&) {}; }},
    {.name = "ranks-share-dropout",
     .summary = "all ranks draw the same masks (huggingface/transformers#31412)",
     .shown_on = "vgg16/ddp",
     .causes = {Cause::RandomStream},
     .needs = needs::both(needs::replicas(), needs::noise()),
     .inject = share_noise},
    {.name = "sampler-seed-per-rank",
     .summary = "each rank slices another shuffle (NVlabs/LongLive#71)",
     .shown_on = "vgg16/ddp",
     .causes = {Cause::InputsDiffer},
     .needs = ranks(),
     .inject = shuffle_per_rank},
    {.name = "syncbn-ignores-counts",
     .summary = "the moments of unequal shards are merged with equal weights (pytorch/pytorch#22192)",
     .shown_on = "vgg16-bn/ddp-sync-bn",
     .causes = {Cause::BatchStatistics},
     .first_step = kShortBatch,
     .needs = unequal_synchronised_shards(),
     .inject = [](Loop& loop) { loop.part<SyncBatchNorm>().forward_shares = equal_shares; }},
    {.name = "syncbn-backward-unweighted",
     .summary = "the backward pass of batch norm weighs unequal shards equally (pytorch/pytorch#36382)",
     .shown_on = "vgg16-bn/ddp-sync-bn",
     .causes = {Cause::GradientDiffers},
     .first_step = kShortBatch,
     .needs = unequal_synchronised_shards(),
     .inject = [](Loop& loop) { loop.part<SyncBatchNorm>().backward_shares = equal_shares; }},
    {.name = "clip-by-shard-norm",
     .summary = "each rank clips by the norm of its own slice (sgl-project/SpecForge#663)",
     .shown_on = "flow/sharded-optimizer",
     .causes = {Cause::GradientDiffers},
     .needs = needs::both(sharded(), needs::clipping()),
     .inject =
         [](Loop& loop) { loop.part<ShardedOptimizer>().global_norm = [](const at::Tensor& own) { return own; }; }},
    {.name = "empty-shard-skips-update",
     .summary = "an empty last tensor makes a multi-tensor step skip the others (NVIDIA/TransformerEngine#3207)",
     .shown_on = "vgg16/sharded-optimizer",
     .causes = {Cause::NoUpdate},
     .needs = sharded(),
     .inject = skip_after_empty_tensor},

    {.name = "other-bucket-size",
     .summary = "gradients are reduced in many small buckets (pytorch/pytorch#30509)",
     .shown_on = "vgg16/ddp",
     .needs = reducer(),
     .inject = [](Loop& loop) { loop.part<Ddp>().bucket_bytes = 4096; },
     .replicas = 3},
    {.name = "ranks-build-other-weights",
     .summary = "each rank builds other weights, and rank 0's overwrite them (karpathy/nanoGPT#22)",
     .shown_on = "flow/ddp",
     .needs = ranks(),
     .inject = build_own_weights},
});

}  // namespace
}  // namespace lockstep
