// The `accumulate` mode: a step's gradient is added up over micro-batches.

#include "harness/torch/train/registry.hpp"

namespace lockstep {
namespace {

constexpr std::int64_t kMicroBatches = 2;

void install_accumulate(Loop& loop) {
  loop.differentiate.wrap([&config = loop.config](const auto& differentiate, const MicroBatch& whole) {
    std::vector<Pass> passes;
    // Another mode may split each again, and the reference is told only how many there are in all.
    const std::vector<Batch> smallest = split(whole.batch, config.micro_batches);
    const std::int64_t each = config.micro_batches / kMicroBatches;
    for (auto first = smallest.begin(); first != smallest.end(); first += each) {
      const Batch batch = each == 1 ? *first : join(std::vector(first, first + each));
      MicroBatch micro_batch = whole;  // and so with the weight of the whole step
      micro_batch.batch = batch;
      micro_batch.last = whole.last && std::ssize(passes) + 1 == kMicroBatches;
      passes.push_back(differentiate(micro_batch));
    }
    return join(passes);
  });
}

void declare_accumulate(TrainingConfig& config) {
  config.micro_batches *= kMicroBatches;
  if (config.scenario.has.batch_norm) config.contract.batch_norm_micro_batches = config.micro_batches;
}

SkipReason needs_of_accumulate(const TrainingConfig& config) {
  if (config.has(Feature::SyncsBatchNorm))
    return "the reference has no contract for batch norm over every rank's micro-batch";
  return std::nullopt;
}

const bool kHasAccumulate = add_mode({.name = "accumulate",
                                      .reach = Reach::Shard,
                                      .needs = needs_of_accumulate,
                                      .declare = declare_accumulate,
                                      .install = install_accumulate});

}  // namespace
}  // namespace lockstep
