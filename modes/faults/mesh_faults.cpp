// Faults of fully sharded and of pipelined training.

#include "modes/faults/needs.hpp"
#include "modes/fsdp.hpp"
#include "modes/pipeline.hpp"

namespace lockstep {
namespace {

/// The last block is never let go, so it is not gathered again after an update.
void keep_a_block_gathered(Loop& loop) {
  Fsdp& mode = loop.part<Fsdp>();
  mode.all_gather.wrap([&mode, kept = at::Tensor()](const auto& all_gather, Fsdp::Block& block) mutable {
    all_gather(block);
    if (&block != &mode.blocks.back()) return;
    if (!kept.defined()) kept = block.whole.clone();
    block.whole.copy_(kept);
  });
}

/// The shards of the batch are padded to one length, and the mean is taken over that.
void count_the_padding(Loop& loop) {
  loop.weigh.wrap([shards = static_cast<double>(loop.config.shards())](const auto& weigh, const Batch& shard) {
    return std::ceil(weigh(shard) / shards) * shards;
  });
}

void overwrite_the_slice(Loop& loop) {
  loop.part<Fsdp>().accumulate = [](Fsdp::Block& block, const at::Tensor& gradient) { block.gradients = gradient; };
}

void all_reduce_only_the_last(Loop& loop) {
  Fsdp& mode = loop.part<Fsdp>();
  const auto latest = std::make_shared<std::map<const Fsdp::Block*, at::Tensor>>();
  mode.accumulate.wrap([latest](const auto& accumulate, Fsdp::Block& block, const at::Tensor& gradient) {
    (*latest)[&block] = gradient.clone();
    accumulate(block, gradient);
  });
  mode.all_reduce.wrap([latest](const auto& all_reduce, Fsdp::Block& block) {
    const at::Tensor earlier = block.gradients - (*latest)[&block];
    block.gradients = (*latest)[&block];
    all_reduce(block);
    block.gradients += earlier;
  });
}

void take_the_latest_backward(Loop& loop) {
  loop.part<Pipeline>().next_backward.wrap([](const auto& next_backward, std::deque<Pipeline::InFlight>& in_flight) {
    // A buffer serves micro-batches of one size.
    if (rows_of(in_flight.front().micro_batch.batch) == rows_of(in_flight.back().micro_batch.batch))
      std::swap(in_flight.front().pass, in_flight.back().pass);
    return next_backward(in_flight);
  });
}

/// As if the stages were set up again between two runs of the schedule.
void clear_before_each_schedule(Loop& loop) {
  loop.forward.wrap([&loop, taken = std::int64_t{0}](const auto& forward, const MicroBatch& micro_batch) mutable {
    if (taken++ % (loop.config.micro_batches / 2) == 0) loop.zero_gradients();
    return forward(micro_batch);
  });
}

Needs with_fsdp() { return needs::both(needs::mode("fsdp"), needs::replicas()); }

Needs with_stages() {
  return needs::both(
      needs::mode("pipeline"),
      needs::that([](const TrainingConfig& config) { return config.replicas > 1; }, "two or more stages"));
}

Needs uneven_last_batch() {
  return needs::that(
      [](const TrainingConfig& config) {
        return !config.scenario.weight && config.batch % config.shards() == 0 &&
               DataLoader(config).samples(DataLoader::kStepsPerEpoch - 1, config.seed).size(0) % config.shards() != 0;
      },
      "a mean over samples, whose short batch alone splits unevenly");
}

const bool kHasMeshFaults = add_faults({
    {.name = "gathered-block-goes-stale",
     .summary = "a block stays gathered over the update, and computes with its old weights (pytorch/pytorch#83129)",
     .shown_on = "transformer/fsdp",
     .causes = {Cause::ForwardDiffers},
     .first_step = 1,
     .needs = with_fsdp(),
     .inject = keep_a_block_gathered,
     .shows_wherever_it_fits = false},
    {.name = "padding-counted-in-mean",
     .summary = "a mean over uneven shards is taken as if they were padded to one length (pytorch/pytorch#162692)",
     .shown_on = "vgg16/fsdp",
     .causes = {Cause::GradientScale},
     .first_step = DataLoader::kStepsPerEpoch - 1,
     .needs = needs::both(with_fsdp(), uneven_last_batch()),
     .inject = count_the_padding},
    {.name = "shard-gradient-overwritten",
     .summary = "each micro-batch's reduced gradient replaces the last one's (ServiceNow/Fast-LLM#550)",
     .shown_on = "transformer/fsdp+accumulate",
     .causes = {Cause::GradientDiffers},
     .needs = needs::both(with_fsdp(), needs::mode("accumulate")),
     .inject = overwrite_the_slice},
    {.name = "hybrid-reduces-last-micro-batch",
     .summary = "only the last micro-batch's gradient is summed over the replicas of a shard (pytorch/pytorch#125484)",
     .shown_on = "transformer/fsdp+ddp+accumulate",
     .causes = {Cause::ReplicasDiffer},
     .needs = needs::both(with_fsdp(), needs::both(needs::mode("ddp"), needs::mode("accumulate"))),
     .inject = all_reduce_only_the_last},
    {.name = "tied-weights-part-across-stages",
     .summary = "the first and the last stage each train their own copy of the embedding (uw-syfi/piper#13)",
     .shown_on = "transformer/pipeline",
     .causes = {Cause::ReplicasDiffer},
     .needs = with_stages(),
     .inject = [](Loop& loop) { loop.part<Pipeline>().sum_tied_gradients = [] {}; },
     .shows_wherever_it_fits = false},
    {.name = "tied-gradient-counted-twice",
     .summary = "both stages that hold the embedding add its gradient to the norm (deepspeedai/DeepSpeed#1252)",
     .shown_on = "transformer/pipeline",
     .causes = {Cause::GradientScale},
     .needs = needs::both(with_stages(), needs::clipping()),
     .inject = [](Loop& loop) { loop.part<Pipeline>().counts = [](const std::string&) { return true; }; },
     .shows_wherever_it_fits = false},
    {.name = "clip-by-stage-norm",
     .summary = "each stage clips by the norm of its own gradients (pytorch/torchtitan#596)",
     .shown_on = "transformer/pipeline",
     .causes = {Cause::GradientDiffers, Cause::ReplicasDiffer},
     .needs = needs::both(with_stages(), needs::clipping()),
     .inject = [](Loop& loop) { loop.part<Pipeline>().global_norm = [](const at::Tensor& own) { return own; }; },
     .shows_wherever_it_fits = false},
    {.name = "pipeline-loss-not-divided",
     .summary =
         "the schedule runs backward on the summed loss, which is divided only for the log (pytorch/torchtitan#2972)",
     .shown_on = "transformer/pipeline",
     .causes = {Cause::GradientScale},
     .needs = with_stages(),
     .inject =
         [](Loop& loop) {
           loop.backward_pass.wrap([](const auto& backward_pass, const MicroBatch& micro_batch, const Pass& pass) {
             backward_pass(micro_batch, {.loss = pass.loss * micro_batch.weight});
           });
         },
     .shows_wherever_it_fits = false},
    {.name = "stage-mixes-up-micro-batches",
     .summary = "a gradient meets the activations of a later micro-batch, which took their buffer "
                "(deepspeedai/DeepSpeed#2800)",
     .shown_on = "vgg16/pipeline",
     .causes = {Cause::GradientDiffers},
     .needs = with_stages(),
     .inject = take_the_latest_backward,
     .shows_wherever_it_fits = false},
    {.name = "stages-drop-accumulated-gradients",
     .summary = "setting the stages up again clears the gradients between micro-batches (NVIDIA-NeMo/Automodel#3530)",
     .shown_on = "transformer/pipeline+accumulate",
     .causes = {Cause::GradientDiffers},
     .needs = needs::both(with_stages(), needs::mode("accumulate")),
     .inject = clear_before_each_schedule,
     .shows_wherever_it_fits = false},
});

}  // namespace
}  // namespace lockstep
