// The `tensor-parallel` mode, after Megatron-LM: every rank takes the whole batch, and holds a slice of each dense
// layer with its part of the optimizer. A layer that widens is split by its outputs, and one that narrows by its
// inputs.

#include "harness/core/trace/key.hpp"
#include "harness/torch/train/registry.hpp"
#include "modes/ranks.hpp"
#include "modes/saved_capsule.hpp"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// How a parameter is split.
struct Cut {
  std::int64_t axis;
  std::int64_t whole;  ///< its length along that axis
};

struct TensorParallel {
  std::unordered_map<const c10::TensorImpl*, Cut> cuts;
  Named<Cut> by_name;

  [[nodiscard]] const Cut* cut_of(const at::Tensor& parameter) const {
    const auto found = cuts.find(parameter.unsafeGetTensorImpl());
    return found != cuts.end() ? &found->second : nullptr;
  }
};

at::Tensor own_slice(const at::Tensor& whole, std::int64_t axis, const Group& group) {
  return whole.tensor_split(group.size(), axis)[group.rank()];
}

/// The slice in its place, among zeros. Added over the ranks these give the whole, even if the slices are unequal.
at::Tensor in_place(const at::Tensor& slice, Cut cut, const Group& group) {
  std::vector<std::int64_t> shape = slice.sizes().vec();
  shape[cut.axis] = cut.whole;
  at::Tensor whole = slice.new_zeros(shape);
  own_slice(whole, cut.axis, group).copy_(slice);
  return whole;
}

at::Tensor summed(const at::Tensor& part, const Group& group) {
  at::Tensor sum = part.clone(at::MemoryFormat::Contiguous);
  group.all_reduce(sum);
  return sum;
}

/// Where the ranks part: each will know only its own share of the gradient.
struct Fork : torch::autograd::Function<Fork> {
  static at::Tensor forward(AutogradContext* node, const at::Tensor& x, const Group* group) {
    SavedCapsule<const Group*>::leave(node, group);
    return x.view_as(x);
  }
  static variable_list backward(AutogradContext* node, const variable_list& incoming) {
    return {summed(incoming[0], *SavedCapsule<const Group*>::of(node)), {}};
  }
};

/// Where they meet again: all get the sum, and the same gradient of it.
struct Join : torch::autograd::Function<Join> {
  static at::Tensor forward(AutogradContext* /*node*/, const at::Tensor& part, const Group* group) {
    return summed(part, *group);
  }
  static variable_list backward(AutogradContext* /*node*/, const variable_list& incoming) { return {incoming[0], {}}; }
};

at::Tensor split_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, Cut cut,
                        const Group& group) {
  const at::Tensor x = Fork::apply(input, &group);
  const std::int64_t features = x.dim() - 1;
  if (cut.axis == 0)
    return Join::apply(in_place(at::linear(x, weight, bias), {.axis = features, .whole = cut.whole}, group), &group);
  const at::Tensor y = Join::apply(at::linear(own_slice(x, features, group), weight), &group);
  return bias.defined() ? y + bias.to(y.scalar_type()) : y;
}

/// An evaluation pass shows which layers the model offers.
void split_layers(Loop& loop, TensorParallel& mode) {
  const detail::Overrides noting{.linear = [&](const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
    const std::int64_t axis = weight.size(0) >= weight.size(1) ? 0 : 1;
    mode.cuts[weight.unsafeGetTensorImpl()] = {.axis = axis, .whole = weight.size(axis)};
    if (axis == 0 && bias.defined()) mode.cuts[bias.unsafeGetTensorImpl()] = {.axis = 0, .whole = bias.size(0)};
    return at::linear(x, weight, bias);
  }};
  ForwardOptions options = ForwardOptions::of_evaluation(loop.config, 0);
  options.overrides = &noting;
  const at::NoGradGuard no_grad;
  loop.model.set_training(false);
  const Batch sample = DataLoader(loop.config).batch(0, at::arange(1, at::kLong));
  for (; options.turn < std::max<std::size_t>(1, loop.config.scenario.recipe.turns.size()); ++options.turn)
    forward(loop.config, loop.model, sample, options, 1);
  loop.model.set_training(true);
  if (mode.cuts.empty())
    throw std::runtime_error(
        "has.linear is set, but an evaluation never calls Context::linear, so there is nothing to split");
  for (const auto& [name, parameter] : loop.parameters) {
    if (const Cut* cut = mode.cut_of(parameter)) {
      mode.by_name.set(name, *cut);
      parameter.set_data(
          own_slice(parameter, cut->axis, group_along(loop.config, Axis::Tensor)).clone(at::MemoryFormat::Contiguous));
    }
  }
}

/// How a parameter, its gradient, a slot or its average is split, if it is.
const Cut* cut_under(const Key& key, const at::Tensor& tensor, const TensorParallel& mode) {
  return (key.kind == Kind::Gradient || is_state(key.kind)) && tensor.dim() > 0 ? mode.by_name.find(key.name) : nullptr;
}

void install_tensor_parallel(Loop& loop) {
  install_ranks(loop);
  export_by_gathering(loop);
  const Group& group = group_along(loop.config, Axis::Tensor);
  TensorParallel& mode = loop.part<TensorParallel>();
  loop.wrap_model.then([&] { split_layers(loop, mode); });
  loop.overrides.linear = [&](const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
    const Cut* cut = mode.cut_of(weight);
    return cut != nullptr ? split_linear(x, weight, bias, *cut, group) : at::linear(x, weight, bias);
  };
  loop.gradient_norm.wrap([&](const auto& norm, const Tensors& gradients) {
    Tensors counted;
    for (const auto& [name, gradient] : gradients) {
      if (group.rank() == 0 || mode.by_name.find(name) != nullptr) counted.set(name, gradient);
    }
    return joint_norm(norm(counted), group);
  });
  loop.place.wrap([&](const auto& place, Axis axis, const Key& key, const at::Tensor& own) -> Placement {
    const Cut* cut = axis == Axis::Tensor ? cut_under(key, own, mode) : nullptr;
    return cut != nullptr ? Placement{.kind = Placement::Kind::Sharded, .axis = cut->axis} : place(axis, key, own);
  });
  loop.load.wrap([&](const auto& load, const Tensors& whole) {
    Tensors own = whole;
    for (const auto& [text, tensor] : whole) {
      if (const Cut* cut = cut_under(Key::parse(text), tensor, mode))
        own.set(text, own_slice(tensor, cut->axis, group));
    }
    load(own);
  });
}

const bool kHasTensorParallel = add_mode({
    .name = "tensor-parallel",
    .reach = Reach::Step,
    .needs =
        [](const TrainingConfig& config) {
          return config.scenario.has.linear ? SkipReason() : "it offers no dense layer to split (has.linear)";
        },
    .replicas = Replicas::Processes,
    .axis = Axis::Tensor,
    .install = install_tensor_parallel,
});

}  // namespace
}  // namespace lockstep
