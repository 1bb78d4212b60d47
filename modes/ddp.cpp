#include "modes/ddp.hpp"

#include "harness/torch/train/habits.hpp"
#include "harness/torch/train/registry.hpp"
#include "modes/ranks.hpp"

namespace lockstep {
namespace {

void make_reducer(Loop& loop, Ddp& ddp, const Habits& habits) {
  std::set<std::string> sparse;
  for (const auto& [name, parameter] : loop.parameters) {
    if (habits.sparse.contains(name.substr(loop.config.ensemble ? name.find('.') + 1 : 0))) sparse.insert(name);
  }
  ddp.reducer.reset();
  ddp.reducer = std::make_unique<Group::Reducer>(data_group(loop.config), loop.parameters, ddp.bucket_bytes,
                                                 habits.unused_parameters, sparse);
}

}  // namespace

void install_ddp(Loop& loop) {
  install_ranks(loop);
  if (loop.config.has(Feature::ShardsWeights)) return;  // that mode adds its shards up over this axis itself
  Ddp& ddp = loop.part<Ddp>();
  Habits& habits = loop.part<Habits>();
  ddp.arm = [&](const at::Tensor& loss) { ddp.reducer->arm(loss); };

  loop.shard_model.then([&] {
    habits = habits_of(loop.config);
    make_reducer(loop, ddp, habits);
  });
  loop.after_update.wrap([&](const auto& after_update) {
    const auto shapes = [&] {
      return loop.parameters.map([](const at::Tensor& one) { return one.sizes().vec(); }).values();
    };
    if (!loop.config.scenario.after_update) return after_update();
    const auto before = shapes();
    after_update();
    if (shapes() != before) make_reducer(loop, ddp, habits);
  });
  // The other micro-batches run as under no_sync().
  loop.forward.wrap([&](const auto& forward, const MicroBatch& micro_batch) {
    if (micro_batch.last) ddp.reducer->before_forward();
    return forward(micro_batch);
  });
  loop.backward_pass.wrap([&](const auto& backward_pass, const MicroBatch& micro_batch, const Pass& pass) {
    if (micro_batch.last) ddp.arm(pass.loss);
    backward_pass(micro_batch, pass);
  });
  // Each loss is a share of the whole batch's, which is right for unequal shards too. The Reducer averages, though.
  loop.backward.wrap([&](const auto& backward, const at::Tensor& loss) { backward(loss * loop.config.shards()); });
}

namespace {

const bool kHasDdp = add_mode({.name = "ddp",
                               .reach = Reach::Step,
                               .features = {Feature::Reducer},
                               .replicas = Replicas::Processes,
                               .axis = Axis::Replicate,
                               .declare = declare_batch_norm_per_replica,
                               .install = install_ddp});

}  // namespace

}  // namespace lockstep
