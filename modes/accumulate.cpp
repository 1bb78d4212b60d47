// The `accumulate` mode: a step's gradient is added up over micro-batches.

#include "harness/train/registry.hpp"

namespace lockstep {
namespace {

constexpr std::int64_t kMicroBatches = 2;

void install_accumulate(Loop& loop) {
  loop.differentiate.wrap([&job = loop.job](const auto& differentiate, const Piece& whole) {
    std::vector<Pass> passes;
    for (const Batch& batch : split(whole.batch, job.micro_batches)) {
      Piece piece = whole;  // and so with the weight of the whole step
      piece.batch = batch;
      piece.last = std::ssize(passes) + 1 == job.micro_batches;
      passes.push_back(differentiate(piece));
    }
    return join(passes);
  });
}

void declare_accumulate(Job& job) {
  job.micro_batches = kMicroBatches;
  if (job.scenario.has.batch_norm) job.contract.batch_norm_micro_batches = kMicroBatches;
}

Objection needs_of_accumulate(const Job& job) {
  if (job.uses("ddp-sync-bn")) return "the reference has no contract for batch norm over every rank's micro-batch";
  return std::nullopt;
}

const bool kHasAccumulate = add_mode({.name = "accumulate",
                                      .reach = Reach::Shard,
                                      .needs = needs_of_accumulate,
                                      .declare = declare_accumulate,
                                      .install = install_accumulate});

}  // namespace
}  // namespace lockstep
