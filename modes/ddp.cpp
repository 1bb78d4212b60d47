#include "modes/ddp.hpp"

#include "harness/torch/distributed/gather.hpp"
#include "harness/torch/train/registry.hpp"
#include "harness/torch/train/vetting.hpp"

namespace lockstep {

at::Tensor shard_of(const at::Tensor& samples, const Group& group) {
  return samples.tensor_split(group.size())[group.rank()];
}

void unshard_by_placement(Loop& loop) {
  loop.unshard = [&loop](const Tensors& record) {
    Tensors shards;
    for (const auto& [key, own] : record) {
      if (loop.placement_of(key, own).kind == Placement::Kind::Sharded) shards.set(key, own);
    }
    const Group& group = *loop.config.group;
    Tensors whole = record;
    whole.merge(group.broadcast(Message{.tensors = gather(group, shards, loop)}).tensors);
    return whole;
  };
}

void install_ranks(Loop& loop) {
  const Group& group = *loop.config.group;
  loop.sample.wrap([&](const auto& sample) { return shard_of(sample(), group); });
  loop.weigh.wrap([&](const auto& weigh, const Batch& shard) {
    if (!loop.config.scenario.weight)
      return static_cast<double>(loop.loader.samples(loop.batches_taken, loop.config.seed).size(0));
    const at::Tensor weight = at::full({1}, weigh(shard), at::kDouble);
    group.all_reduce(weight);
    return weight.item<double>();
  });
  loop.wrap_model.then([&] { group.broadcast(loop.model.saved().values()); });
  loop.between_steps.then([&] { group.broadcast(loop.model.buffers.values()); });
}

void install_ddp(Loop& loop) {
  install_ranks(loop);
  const Group& group = *loop.config.group;
  Ddp& ddp = loop.part<Ddp>();
  ddp.arm = [&](const at::Tensor& loss) { ddp.reducer->arm(loss); };
  loop.wrap_model.then([&] {
    ddp.reducer =
        std::make_unique<Group::Reducer>(group, loop.parameters, ddp.bucket_bytes, has_unused_parameters(loop.config));
  });
  loop.forward.wrap([&](const auto& forward, const MicroBatch& micro_batch) {
    if (!micro_batch.last) return forward(micro_batch);  // as under no_sync()
    ddp.reducer->before_forward();
    Pass pass = forward(micro_batch);
    ddp.arm(pass.loss);
    return pass;
  });
  // Each loss is a share of the whole batch's, which is right for unequal shards too. The Reducer averages, though.
  loop.backward.wrap([&](const auto& backward, const at::Tensor& loss) { backward(loss * group.size()); });
}

namespace {

const bool kHasDdp = add_mode({.name = "ddp",
                               .reach = Reach::Step,
                               .features = {Feature::Reducer},
                               .replicas = Replicas::Processes,
                               .declare = declare_batch_norm_per_replica,
                               .install = install_ddp});

}  // namespace
}  // namespace lockstep
