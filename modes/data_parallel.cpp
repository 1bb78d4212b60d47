#include "modes/data_parallel.hpp"

#include <c10/core/DeviceGuard.h>

#include "harness/torch/train/registry.hpp"
#include "modes/replica_threads.hpp"

namespace lockstep {
namespace {

void add_gradients(const Tensors& parameters, const Model& replica) {
  for (const auto& [name, copy] : replica.parameters) {
    if (!copy.grad().defined()) continue;
    const at::Tensor part = std::exchange(copy.mutable_grad(), {}).to(parameters[name].device());
    at::Tensor& sum = parameters[name].mutable_grad();
    sum = sum.defined() ? sum.add_(part) : part;
  }
}

void share_with_first_replica(const Loop& loop, const DataParallel& mode) {
  for (const auto& [name, own] : mode.replicas.front().parameters) own.set_data(loop.model.parameters[name].detach());
}

void install_data_parallel(Loop& loop) {
  const TrainingConfig& config = loop.config;
  DataParallel& mode = loop.part<DataParallel>();
  mode.replicate = [&](std::int64_t replica) { return loop.make_model(config.device_of(replica)); };
  mode.reduce = [&] {
    for (const Model& replica : mode.replicas) add_gradients(loop.parameters, replica);
  };
  mode.keep_buffers = [&] { assign(loop.model.buffers, mode.replicas.front().buffers); };

  loop.wrap_model.then([&] {
    for (std::int64_t replica = 0; replica < config.replicas; ++replica)
      mode.replicas.push_back(mode.replicate(replica));
    share_with_first_replica(loop, mode);
  });
  if (config.scenario.after_update) loop.after_update.then([&] { share_with_first_replica(loop, mode); });

  loop.differentiate.wrap([&, threads = std::make_shared<ReplicaThreads>(config.replicas)](const auto& differentiate,
                                                                                           const MicroBatch& whole) {
    const std::vector<Batch> shards = split(whole.batch, config.replicas);
    std::vector<Pass> passes(shards.size());
    threads->run([&](std::int64_t replica) {
      const at::Device device = config.device_of(replica);
      const c10::DeviceGuard on_its_device(device);
      MicroBatch micro_batch = whole;
      micro_batch.model = &mode.replicas[replica];
      micro_batch.batch = shards[replica].map([&](const at::Tensor& tensor) { return tensor.to(device); });
      if (replica > 0) assign_with_shapes(micro_batch.model->parameters, loop.model.parameters);
      assign_with_shapes(micro_batch.model->buffers, loop.model.buffers);
      passes[replica] = differentiate(micro_batch);
    });
    mode.reduce();
    mode.keep_buffers();
    return join(passes);
  });
}

const bool kHasDataParallel = add_mode({
    .name = "data-parallel",
    .reach = Reach::Step,
    .features = {Feature::ReplicaThreads},
    .replicas = Replicas::Threads,
    .declare = declare_batch_norm_per_replica,
    .install = install_data_parallel,
});

}  // namespace
}  // namespace lockstep
