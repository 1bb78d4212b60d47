// The `tensor-parallel` mode, after Megatron-LM: every rank takes the whole batch, and holds a slice of each dense
// layer with its part of the optimizer. A layer that widens is split by its outputs, and one that narrows by its
// inputs.

#include "harness/core/trace/key.hpp"
#include "harness/torch/train/registry.hpp"
#include "modes/ddp.hpp"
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
  forward(loop.config, loop.model, DataLoader(loop.config).batch(0, at::arange(1, at::kLong)), options, 1);
  loop.model.set_training(true);
  if (mode.cuts.empty())
    throw std::runtime_error(
        "has.linear is set, but an evaluation never calls Context::linear, so there is nothing to split");
  for (const auto& [name, parameter] : loop.parameters) {
    if (const Cut* cut = mode.cut_of(parameter)) {
      parameter.set_data(own_slice(parameter, cut->axis, *loop.config.group).clone(at::MemoryFormat::Contiguous));
    }
  }
}

at::Tensor whole_norm(const Loop& loop, const TensorParallel& mode) {
  const Group& group = *loop.config.group;
  at::Tensor squares = at::zeros({}, at::TensorOptions(loop.config.device).dtype(loop.config.dtype()));
  for (const auto& [name, gradient] : gradients_of(loop.parameters)) {
    if (group.rank() == 0 || mode.cut_of(loop.parameters[name]) != nullptr) squares += gradient.square().sum();
  }
  return summed(squares, group).sqrt();
}

/// How a parameter, its gradient, a slot or its average is split, if it is.
const Cut* cut_under(const Key& key, const at::Tensor& tensor, const Loop& loop, const TensorParallel& mode) {
  const at::Tensor* parameter =
      key.kind == Kind::Gradient || is_state(key.kind) ? loop.parameters.find(key.name) : nullptr;
  return parameter != nullptr && tensor.dim() > 0 ? mode.cut_of(*parameter) : nullptr;
}

void install_tensor_parallel(Loop& loop) {
  const Group& group = *loop.config.group;
  TensorParallel& mode = loop.part<TensorParallel>();
  loop.wrap_model.then([&] {
    group.broadcast(loop.model.saved().values());
    split_layers(loop, mode);
  });
  loop.overrides.linear = [&](const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
    const Cut* cut = mode.cut_of(weight);
    return cut != nullptr ? split_linear(x, weight, bias, *cut, group) : at::linear(x, weight, bias);
  };
  loop.gradient_norm = [&] { return whole_norm(loop, mode); };
  loop.place.wrap([&](const auto& place, const Key& key, const at::Tensor& own) -> Placement {
    if (const Cut* cut = cut_under(key, own, loop, mode)) return {.kind = Placement::Kind::Sharded, .axis = cut->axis};
    return key.kind <= Kind::Loss ? Placement() : place(key, own);
  });
  unshard_by_placement(loop);
  loop.load = [&](const Tensors& whole) {
    Tensors own = whole;
    for (const auto& [text, tensor] : whole) {
      if (const Cut* cut = cut_under(Key::parse(text), tensor, loop, mode))
        own.set(text, own_slice(tensor, cut->axis, group));
    }
    assign(loop.loadable(), own);
  };
  loop.exported = [&] {
    Tensors own;
    own.merge(loop.parameters, "param/");
    Model gathered = loop.make_model(loop.config.device);
    assign(gathered.parameters, loop.unshard(own).under("param/"));
    assign(gathered.buffers, loop.model.buffers);
    return gathered;
  };
}

const bool kHasTensorParallel = add_mode({
    .name = "tensor-parallel",
    .reach = Reach::Step,
    .needs =
        [](const TrainingConfig& config) {
          return config.scenario.has.linear ? SkipReason() : "it offers no dense layer to split (has.linear)";
        },
    .replicas = Replicas::Processes,
    .declare = [](TrainingConfig& config) { config.splits_batch = false; },
    .install = install_tensor_parallel,
});

}  // namespace
}  // namespace lockstep
