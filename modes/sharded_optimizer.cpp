#include "modes/sharded_optimizer.hpp"

#include <algorithm>

#include "harness/core/trace/key.hpp"
#include "harness/torch/train/registry.hpp"
#include "modes/ddp.hpp"

namespace lockstep {
namespace {

at::Tensor slice_of(const at::Tensor& whole, const Group& group) {
  const std::int64_t length = whole.numel() / group.size();
  return whole.narrow(0, group.rank() * length, length);
}

/// Calls `visit(name, parameter, start)` with each trainable parameter's place in the buffer, and returns their end.
template <class Visit>
std::int64_t lay_out(const Model& model, const Visit& visit) {
  std::int64_t start = 0;
  for (const auto& [name, parameter] : model.parameters) {
    if (!parameter.requires_grad()) continue;
    visit(name, parameter, start);
    start += parameter.numel();
  }
  return start;
}

/// The part of a rank's `slice` that belongs to the parameter at `start` in the whole.
at::Tensor shard_in(const at::Tensor& slice, const Group& group, const at::Tensor& parameter, std::int64_t start) {
  const std::int64_t first = start - (group.rank() * slice.numel());
  return slice.slice(0, std::max<std::int64_t>(first, 0), std::max<std::int64_t>(first + parameter.numel(), 0));
}

void flatten(Loop& loop, ShardedOptimizer& mode) {
  const Group& group = *loop.config.group;
  const std::int64_t length = (lay_out(loop.model, [](const auto&...) {}) + group.size() - 1) / group.size();
  mode.weights = at::zeros({length * group.size()}, at::TensorOptions(loop.config.device).dtype(loop.config.dtype()));
  mode.gradients = mode.weights.new_zeros({length});
  lay_out(loop.model, [&](const std::string& name, const at::Tensor& parameter, std::int64_t start) {
    parameter.set_data(mode.weights.narrow(0, start, parameter.numel()).view_as(parameter).copy_(parameter.detach()));
    loop.parameters.set(name,
                        shard_in(slice_of(mode.weights, group), group, parameter, start).detach().requires_grad_());
  });
}

void scatter_gradients(Loop& loop, const ShardedOptimizer& mode) {
  const Group& group = *loop.config.group;
  const at::Tensor whole = at::zeros_like(mode.weights);
  lay_out(loop.model, [&](const std::string& name, const at::Tensor& parameter, std::int64_t start) {
    const at::Tensor own = std::exchange(parameter.mutable_grad(), {});
    if (own.defined()) whole.narrow(0, start, own.numel()).copy_(own.flatten());
    loop.parameters[name].mutable_grad() = shard_in(mode.gradients, group, parameter, start);
  });
  group.reduce_scatter(mode.gradients, whole);
}

/// Of its gradient, its optimizer state and its average, a rank has the flat shard that falls in its slice.
bool is_sharded(const Key& key, const at::Tensor& own, const Model& model) {
  const bool follows_the_slice = key.kind == Kind::Gradient || key.kind == Kind::Slot || key.kind == Kind::Ema;
  return follows_the_slice && own.dim() > 0 && model.parameters[key.name].requires_grad();
}

void load(Loop& loop, const ShardedOptimizer& mode, const Tensors& whole) {
  assign(loop.model.parameters, whole.under("param/"));
  Tensors own = whole;
  const at::Tensor flat = at::zeros_like(mode.weights);
  std::unordered_map<std::string, std::int64_t> starts;
  lay_out(loop.model, [&](const std::string& name, const at::Tensor&, std::int64_t start) { starts[name] = start; });
  for (const auto& [text, tensor] : whole) {
    const Key key = Key::parse(text);
    if (key.kind == Kind::Buffer || key.part == "step" || !starts.contains(key.name)) continue;
    flat.narrow(0, starts[key.name], tensor.numel()).copy_(tensor.flatten());
    own.set(text, shard_in(slice_of(flat, *loop.config.group), *loop.config.group, tensor, starts[key.name]).clone());
  }
  assign(loop.loadable(), own);
}

void install_sharded_optimizer(Loop& loop) {
  install_ranks(loop);
  const Group& group = *loop.config.group;
  ShardedOptimizer& mode = loop.part<ShardedOptimizer>();
  mode.global_norm = [&](const at::Tensor& own) {
    const at::Tensor squares = own.square();
    group.all_reduce(squares);
    return squares.sqrt();
  };
  mode.update_slice = loop.update;

  loop.wrap_model.then([&] { flatten(loop, mode); });
  loop.differentiate.wrap([&](const auto& differentiate, const MicroBatch& micro_batch) {
    Pass pass = differentiate(micro_batch);
    scatter_gradients(loop, mode);
    return pass;
  });
  loop.gradient_norm = [&] { return mode.global_norm(mode.gradients.norm()); };
  loop.update = [&] {
    mode.update_slice();
    group.all_gather(mode.weights, slice_of(mode.weights, group).clone());
  };
  loop.load = [&](const Tensors& whole) { load(loop, mode, whole); };
  loop.unpack = [&](Tensors record) {
    // Every rank has all the weights, though its optimizer holds only their shards.
    for (const auto& [name, parameter] : loop.model.parameters) {
      if (record.find("param/" + name) != nullptr) record.set("param/" + name, parameter);
    }
    return record;
  };
  loop.place.wrap([&](const auto& place, const Key& key, const at::Tensor& own) -> Placement {
    if (!is_sharded(key, own, loop.model)) return place(key, own);
    return {.kind = Placement::Kind::Sharded, .shape = loop.model.parameters[key.name].sizes().vec()};
  });
  unshard_by_placement(loop);
}

const bool kHasShardedOptimizer = add_mode({.name = "sharded-optimizer",
                                            .reach = Reach::Step,
                                            .features = {Feature::LaysOutWeights},
                                            .replicas = Replicas::Processes,
                                            .declare = declare_batch_norm_per_replica,
                                            .install = install_sharded_optimizer});

}  // namespace
}  // namespace lockstep
