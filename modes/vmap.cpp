#include "modes/vmap.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "harness/core/trace/key.hpp"
#include "harness/torch/train/registry.hpp"
#include "modes/batching.hpp"

namespace lockstep {
namespace {

/// `first` names one member's tensors, and `all` holds every member's.
Tensors stack_members(Loop& loop, const Tensors& first, const Tensors& all) {
  const Vmap& vmap = loop.part<Vmap>();
  Tensors stacks;
  for (const auto& [name, tensor] : first) {
    std::vector<at::Tensor> own;
    std::vector<at::Tensor> values;
    for (std::int64_t member = 0; member < loop.config.members; ++member) {
      own.push_back(all[fmt::format("{}.{}", member, name)]);
      values.push_back(own.back().detach());
    }
    const at::Tensor stack = vmap.stack(values);
    for (std::int64_t member = 0; member < loop.config.members; ++member) vmap.write_back(own[member], stack[member]);
    stacks.set(name, stack.detach().requires_grad_(tensor.requires_grad()));
  }
  return stacks;
}

Tensors unstack(const Tensors& record, const Vmap& vmap, std::int64_t members) {
  Tensors each;
  for (const auto& [text, tensor] : record) {
    const Key key = Key::parse(text);
    if ((key.kind != Kind::Gradient && !is_state(key.kind)) || vmap.parameters.find(key.name) == nullptr) {
      each.set(text, tensor);
      continue;
    }
    const at::Tensor values = tensor.detach();
    for (std::int64_t member = 0; member < members; ++member) {
      const Key own{.kind = key.kind, .name = fmt::format("{}.{}", member, key.name), .part = key.part};
      each.set(own.text(), values.dim() == 0 ? values : values[member]);  // a step count is shared
    }
  }
  return each;
}

void install_vmap(Loop& loop) {
  Vmap& vmap = loop.part<Vmap>();
  stack_the_members(loop);
  loop.unbatch = Batching::behind;

  const at::Tensor numbers = at::arange(loop.config.members, at::TensorOptions(loop.config.device).dtype(at::kLong));
  loop.forward = [&loop, &vmap, numbers](const MicroBatch& micro_batch) {
    const at::Tensor streams = numbers + micro_batch.options.stream;
    Pass pass;
    {
      Batching batching(loop.config.members);
      for (const auto& [name, tensor] : vmap.first.parameters) batching.substitute(tensor, vmap.parameters[name]);
      for (const auto& [name, tensor] : vmap.first.buffers) batching.substitute(tensor, vmap.buffers[name]);
      const ForwardOptions options{.stream = batching.batched(streams),
                                   .overrides = micro_batch.options.overrides,
                                   .turn = micro_batch.options.turn};
      loop.compute(
          [&] { pass = forward_member(loop.config, *micro_batch.model->members.front(), micro_batch.batch, options); });
      pass = {.loss = batching.stacked(pass.loss),
              .rows = pass.rows.map([&](const at::Tensor& rows) { return batching.stacked(rows).transpose(0, 1); })};
    }
    pass.loss = vmap.combine(pass.loss) / micro_batch.weight;  // outside the transform, which taxes every operator
    return pass;
  };
}

SkipReason needs_of_vmap(const TrainingConfig& config) {
  if (config.scenario.has.inner_backward) return "its forward pass calls autograd, which vmap does not allow";
  if (!config.ensemble) return "it is one model; add --members N to make it an ensemble";
  return std::nullopt;
}

const bool kHasVmap = add_mode({.name = "vmap",
                                .reach = Reach::Step,
                                .features = {Feature::StacksMembers, Feature::LaysOutWeights},
                                .needs = needs_of_vmap,
                                .install = install_vmap});

}  // namespace

void stack_the_members(Loop& loop) {
  Vmap& vmap = loop.part<Vmap>();
  loop.wrap_model.then([&] {
    vmap.first.parameters = parameters_of(*loop.model.members.front());
    vmap.first.buffers = buffers_of(*loop.model.members.front());
    vmap.parameters = stack_members(loop, vmap.first.parameters, loop.model.parameters);
    vmap.buffers = stack_members(loop, vmap.first.buffers, loop.model.buffers);
    loop.parameters = vmap.parameters;
  });
  loop.unpack = [&](const Tensors& record) { return unstack(record, vmap, loop.config.members); };
}

}  // namespace lockstep
