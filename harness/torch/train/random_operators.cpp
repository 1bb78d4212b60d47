#include "harness/torch/train/random_operators.hpp"

#include <ATen/ATen.h>

#include <mutex>

#include "harness/torch/train/kept_generator.hpp"

namespace lockstep {
namespace {

using Arguments = std::vector<c10::IValue>;

bool is_one_of(const c10::OperatorHandle& op, std::initializer_list<std::string_view> names) {
  std::string_view name = op.schema().name();
  name.remove_prefix(name.rfind(':') + 1);
  if (name.ends_with('_')) name.remove_suffix(1);
  return std::ranges::find(names, name) != names.end();
}

/// The argument of this name, of a call on top of the stack.
c10::IValue& argument(const c10::OperatorHandle& op, torch::jit::Stack& stack, const char* name) {
  return torch::jit::peek(stack, op.schema().argumentIndexWithName(name).value(), op.schema().arguments().size());
}

/// dropout(input, p, train), and its kin that work in place or on whole channels.
void drop(const c10::OperatorHandle& op, torch::jit::Stack& stack, const DropoutMask& mask) {
  const Arguments given = torch::jit::pop(stack, 3);
  const at::Tensor& x = given[0].toTensor();
  const double probability = given[1].toDouble();
  if (!given[2].toBool() || probability == 0 || x.numel() == 0) return torch::jit::push(stack, x);
  std::vector<std::int64_t> shape = x.sizes().vec();
  if (is_one_of(op, {"feature_dropout"}) && shape.size() > 2) std::fill(shape.begin() + 2, shape.end(), 1);
  const at::Tensor factors = mask(x, shape, probability);
  torch::jit::push(stack, op.schema().is_mutable() ? x.mul_(factors) : x * factors);
}

/// One call for each layer. A list of tensors or a tensor, `hx`, has the states of all the layers and directions.
void recur_by_layers(const c10::OperatorHandle& op, torch::jit::Stack& stack, const DropoutMask& mask) {
  Arguments given = torch::jit::pop(stack, op.schema().arguments().size());
  const std::int64_t layers = std::exchange(argument(op, given, "num_layers"), 1).toInt();
  const double probability = std::exchange(argument(op, given, "dropout"), 0.0).toDouble();
  const c10::IValue all_states = argument(op, given, "hx");
  const std::vector<at::Tensor> states =
      all_states.isTensor() ? std::vector{all_states.toTensor()} : all_states.toTensorVector();
  const std::vector<at::Tensor> weights = argument(op, given, "params").toTensorVector();
  const std::int64_t each = std::ssize(weights) / layers;

  std::vector<std::vector<at::Tensor>> last_states(states.size());
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    torch::jit::Stack call = given;
    std::vector<at::Tensor> own = states;
    for (at::Tensor& state : own) state = state.tensor_split(layers)[layer];
    argument(op, call, "hx") = all_states.isTensor() ? c10::IValue(own.front()) : c10::IValue(own);
    argument(op, call, "params") = at::TensorList(weights).slice(layer * each, each).vec();
    op.callBoxed(call);
    const at::Tensor& x = call.front().toTensor();
    given.front() = layer + 1 < layers ? x * mask(x, x.sizes(), probability) : x;
    for (std::size_t state = 0; state < states.size(); ++state)
      last_states[state].push_back(call[state + 1].toTensor());
  }
  torch::jit::push(stack, given.front());
  for (const std::vector<at::Tensor>& parts : last_states) torch::jit::push(stack, at::cat(parts));
}

/// With an identity matrix for the values, the operator itself gives its weights.
void attend_openly(const c10::OperatorHandle& op, torch::jit::Stack& stack, const DropoutMask& mask) {
  const double probability = std::exchange(argument(op, stack, "dropout_p"), 0.0).toDouble();
  at::Tensor values = argument(op, stack, "value").toTensor();
  std::vector<std::int64_t> shape = values.sizes().vec();
  shape.back() = values.size(-2);
  argument(op, stack, "value") = at::eye(shape.back(), values.options()).expand(shape).contiguous();
  op.callBoxed(stack);
  const at::Tensor weights = torch::jit::pop(stack).toTensor();
  if (values.dim() > 3 && values.size(-3) != weights.size(-3))
    values = values.repeat_interleave(weights.size(-3) / values.size(-3), -3);
  torch::jit::push(stack, (weights * mask(weights, weights.sizes(), probability)).matmul(values));
}

/// The arguments for a part of the result, on the CPU and in float64.
Arguments for_part(const c10::OperatorHandle& op, Arguments given, const at::Tensor& result,
                   std::optional<std::int64_t> axis, std::int64_t start, std::int64_t length) {
  for (std::size_t place = 0; place < given.size(); ++place) {
    c10::IValue& value = given[place];
    const std::string& name = op.schema().arguments()[place].name();
    const bool counts_samples = axis == result.dim() - 1 && is_one_of(op, {"multinomial"});
    if (value.isTensor() && value.toTensor().defined()) {
      at::Tensor tensor = value.toTensor();
      const std::int64_t own_axis = axis.value_or(0) + tensor.dim() - result.dim();
      if (axis && !counts_samples && own_axis >= 0 && tensor.size(own_axis) == result.size(*axis))
        tensor = tensor.narrow(own_axis, start, length);
      value =
          tensor.to(at::kCPU, tensor.is_floating_point() ? at::kDouble : tensor.scalar_type(), false, /*copy=*/true);
    } else if (name == "size" && axis) {
      std::vector<std::int64_t> shape = result.sizes().vec();
      shape[*axis] = length;
      value = shape;
    } else if (name == "num_samples" && counts_samples) {
      value = length;
    } else if (name == "dtype" && result.is_floating_point()) {
      value = at::kDouble;
    } else if (name == "device" || name == "generator") {
      value = c10::IValue();
    }
  }
  return given;
}

}  // namespace

std::mutex& global_generator_lock() {
  static std::mutex lock;
  return lock;
}

bool may_draw(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::nondeterministic_seeded) || op.schema().name().find("dropout") != std::string::npos;
}

bool only_draws(const c10::OperatorHandle& op) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  return std::ranges::none_of(arguments, &c10::Argument::is_out) && is_one_of(op, {"rand",
                                                                                   "rand_like",
                                                                                   "randn",
                                                                                   "randn_like",
                                                                                   "randint",
                                                                                   "randint_like",
                                                                                   "randperm",
                                                                                   "random",
                                                                                   "uniform",
                                                                                   "normal",
                                                                                   "bernoulli",
                                                                                   "multinomial",
                                                                                   "exponential",
                                                                                   "cauchy",
                                                                                   "log_normal",
                                                                                   "geometric",
                                                                                   "poisson",
                                                                                   "binomial",
                                                                                   "_standard_gamma",
                                                                                   "_sample_dirichlet",
                                                                                   "rrelu",
                                                                                   "alpha_dropout",
                                                                                   "feature_alpha_dropout"});
}

bool call_with_masks(const c10::OperatorHandle& op, torch::jit::Stack& stack, const DropoutMask& mask) {
  if (is_one_of(op, {"dropout", "feature_dropout"})) {
    drop(op, stack, mask);
  } else if (is_one_of(op, {"lstm", "gru", "rnn_tanh", "rnn_relu"}) && op.schema().overload_name() == "input" &&
             argument(op, stack, "train").toBool() && argument(op, stack, "dropout").toDouble() > 0) {
    recur_by_layers(op, stack, mask);
  } else if (is_one_of(op, {"scaled_dot_product_attention"}) && argument(op, stack, "dropout_p").toDouble() > 0) {
    attend_openly(op, stack, mask);
  } else {
    return false;
  }
  return true;
}

void call_with_seeds(const c10::OperatorHandle& op, torch::jit::Stack& stack, const SeedsFor& seeds_for) {
  const Arguments given = torch::jit::pop(stack, op.schema().arguments().size());
  // Not every operator takes a generator, so replicas' threads take turns at the global one.
  const std::scoped_lock lock(global_generator_lock());
  KeptGenerator generator;
  const bool in_place = op.schema().is_mutable();
  at::Tensor result = in_place ? given.front().toTensor() : at::Tensor();
  if (!in_place) {
    torch::jit::Stack call = given;
    op.callBoxed(call);
    result = call.front().toTensor();
  }
  std::optional<std::int64_t> axis;
  const at::Tensor seeds = seeds_for(result.sizes(), axis).cpu();
  if (result.numel() == 0) return torch::jit::push(stack, result);

  const std::int64_t parts = axis ? seeds.numel() : 1;
  const std::int64_t length = axis ? result.size(*axis) / parts : 0;
  std::vector<at::Tensor> drawn;
  for (std::int64_t part = 0; part < parts; ++part) {
    torch::jit::Stack call = for_part(op, given, result, axis, part * length, length);
    generator.seed(seeds[part].item<std::int64_t>());
    op.callBoxed(call);
    drawn.push_back(call.front().toTensor());
  }
  const at::Tensor whole = axis ? at::cat(drawn, *axis) : drawn.front();
  torch::jit::push(stack, in_place ? result.copy_(whole) : whole.to(result.device(), result.scalar_type()));
}

}  // namespace lockstep
