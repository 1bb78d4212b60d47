#include "modes/sharded_optimizer.hpp"

#include "harness/torch/train/registry.hpp"
#include "modes/ranks.hpp"

namespace lockstep {
namespace {

Tensors trainable_in(const Model& model) {
  Tensors trainable;
  for (const auto& [name, parameter] : model.parameters) {
    if (parameter.requires_grad()) trainable.set(name, parameter);
  }
  return trainable;
}

void flatten(Loop& loop, ShardedOptimizer& mode) {
  const FlatShards& layout = mode.layout.emplace(trainable_in(loop.model), *loop.config.group);
  mode.weights = at::zeros({layout.size()}, at::TensorOptions(loop.config.device).dtype(loop.config.dtype()));
  mode.gradients = mode.weights.new_zeros({layout.slice_size()});
  for (const auto& [name, parameter] : trainable_in(loop.model)) {
    parameter.set_data(layout.tensor_in(mode.weights, name).copy_(parameter.detach()));
    loop.parameters.set(name, layout.shard_in(layout.slice_of(mode.weights), name).detach().requires_grad_());
  }
}

void scatter_gradients(Loop& loop, const ShardedOptimizer& mode) {
  const Group& group = *loop.config.group;
  const at::Tensor whole = at::zeros_like(mode.weights);
  Named<bool> used;
  for (const auto& [name, parameter] : trainable_in(loop.model)) {
    const at::Tensor own = std::exchange(parameter.mutable_grad(), {});
    if (own.defined()) mode.layout->tensor_in(whole, name).copy_(own.to_dense());
    used.set(name, own.defined());
  }
  group.reduce_scatter(mode.gradients, whole);
  for (const std::string& name : used_on_any_rank(used, group))
    loop.parameters[name].mutable_grad() = mode.layout->shard_in(mode.gradients, name);
}

void install_sharded_optimizer(Loop& loop) {
  install_ranks(loop);
  const Group& group = *loop.config.group;
  ShardedOptimizer& mode = loop.part<ShardedOptimizer>();
  mode.global_norm = [&](const at::Tensor& own) { return joint_norm(own, group); };
  mode.update_slice = loop.update;

  loop.wrap_model.then([&] { flatten(loop, mode); });
  loop.differentiate.wrap([&](const auto& differentiate, const MicroBatch& micro_batch) {
    Pass pass = differentiate(micro_batch);
    scatter_gradients(loop, mode);
    return pass;
  });
  loop.gradient_norm.wrap(
      [&](const auto& norm, const Tensors& gradients) { return mode.global_norm(norm(gradients)); });
  loop.update = [&] {
    mode.update_slice();
    group.all_gather(mode.weights, mode.layout->slice_of(mode.weights).clone());
  };
  loop.load = [&](const Tensors& whole) {
    assign(loop.model.parameters, whole.under("param/"));
    Tensors own = whole;
    for (const auto& [text, tensor] : whole) {
      if (const Key key = Key::parse(text); mode.layout->holds(key, tensor))
        own.set(text, mode.layout->shard_of(key, tensor));
    }
    assign(loop.loadable(), own);
  };
  loop.unpack = [&](Tensors record) {
    // Every rank has all the weights, though its optimizer holds only their shards.
    for (const auto& [name, parameter] : loop.model.parameters) {
      if (record.find("param/" + name) != nullptr) record.set("param/" + name, parameter);
    }
    return record;
  };
  loop.place.wrap([&](const auto& place, Axis axis, const Key& key, const at::Tensor& own) {
    return key.kind != Kind::Parameter && mode.layout->holds(key, own) ? mode.layout->placement_of(key)
                                                                       : place(axis, key, own);
  });
}

const bool kHasShardedOptimizer = add_mode({.name = "sharded-optimizer",
                                            .reach = Reach::Step,
                                            .features = {Feature::LaysOutWeights},
                                            .replicas = Replicas::Processes,
                                            .declare = declare_batch_norm_per_replica,
                                            .install = install_sharded_optimizer});

}  // namespace
}  // namespace lockstep
