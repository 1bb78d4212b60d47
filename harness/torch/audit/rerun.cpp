#include "harness/torch/audit/rerun.hpp"

#include <fmt/format.h>

#include <set>

#include "harness/core/judge/margins.hpp"
#include "harness/torch/audit/attention.hpp"
#include "harness/torch/train/formats.hpp"
#include "harness/torch/train/jitter.hpp"
#include "harness/torch/train/operator_watch.hpp"
#include "harness/torch/train/transfers.hpp"

namespace lockstep {
namespace {

using Values = std::vector<c10::IValue>;

constexpr int kMostProbes = 8;

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> found;
  for_each_tensor(values, [&](const at::Tensor& tensor) { found.push_back(tensor); });
  return found;
}

Precision coarsest(const std::vector<at::Tensor>& tensors) {
  Precision found = Precision::Float64;
  for (const at::Tensor& tensor : tensors) found = std::max(found, precision_of(tensor.scalar_type()));
  return found;
}

const c10::IValue* argument_named(const Call& call, const char* name) {
  const std::optional<int> place = call.op.schema().argumentIndexWithName(name);
  return place ? &call.arguments[*place] : nullptr;
}

bool is_dtype(const c10::Argument& formal) {
  const auto optional = formal.real_type()->cast<c10::OptionalType>();
  return (optional ? optional->getElementType() : formal.real_type())->kind() == c10::TypeKind::ScalarTypeType;
}

/// Attention is marked as random whether or not it drops anything.
bool draws(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::optional<int> dropout = op.schema().argumentIndexWithName("dropout_p");
  return op.hasTag(at::Tag::nondeterministic_seeded) && (!dropout || arguments[*dropout].toDouble() != 0);
}

/// A kernel that decides by a number first rounds that number to the tensor's format.
bool decides(const Call& call, const std::vector<at::Tensor>& returned) {
  const std::string& name = call.op.schema().name();
  return name.starts_with("aten::threshold") || name == "aten::hardtanh_backward" ||
         (returned.size() == 1 && returned.front().scalar_type() == at::kBool);
}

/// The arguments in float64. Those that fused optimizers insist on having in float32 stay so.
Values widened(const Call& call, std::optional<at::ScalarType> round_numbers_to, Jitter* jitter) {
  static const std::set<std::string> kCounters{"state_steps", "grad_scale", "found_inf", "inv_scale"};
  Values wide;
  for (const c10::Argument& formal : call.op.schema().arguments()) {
    c10::IValue value = call.arguments[wide.size()];
    if (is_dtype(formal) && value.isInt() && at::isFloatingType(value.toScalarType())) value = at::kDouble;
    if (formal.name() == "half_to_float") value = false;
    if (value.isDouble() && round_numbers_to)
      value = at::scalar_tensor(value.toDouble(), *round_numbers_to).item<double>();
    wide.push_back(with_tensors(value, [&](const at::Tensor& tensor) {
      if (!tensor.is_floating_point() || kCounters.contains(formal.name())) return tensor.clone();
      at::Tensor copy = tensor.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
      if (jitter != nullptr) jitter->apply(copy);
      return copy;
    }));
  }
  return wide;
}

/// A call's arguments after it, and then what it returned: a fused optimizer returns nothing, and batch norm changes
/// its running statistics without saying so.
Values results_of(const c10::OperatorHandle& op, Values arguments) {
  torch::jit::Stack stack = arguments;
  if (is_gpu_attention(op)) {
    stack = attention_by_math(op, arguments);
  } else {
    op.callBoxed(stack);
  }
  arguments.insert(arguments.end(), stack.begin(), stack.end());
  return arguments;
}

/// The values of the first argument that `indices` point to. Tied ones may be picked either way.
std::optional<at::Tensor> selected(const Call& call, const at::Tensor& indices) {
  const std::string& name = call.op.schema().name();
  if (indices.scalar_type() != at::kLong || !call.arguments.front().isTensor()) return std::nullopt;
  const at::Tensor& input = call.arguments.front().toTensor();
  if (const std::size_t pool = name.find("max_pool"); pool != std::string::npos) {
    const std::int64_t plane = name[pool + 8] == '3' ? -3 : -2;
    return input.flatten(plane).gather(-1, indices.flatten(plane));
  }
  const c10::IValue* dim = argument_named(call, "dim");
  if (dim == nullptr || !(dim->isInt() || dim->isNone())) return std::nullopt;
  if (dim->isNone()) return input.take(indices);
  return input.gather(dim->toInt(), indices.dim() < input.dim() ? indices.unsqueeze(dim->toInt()) : indices);
}

/// The same result from the kernel, in float64, and in float64 from jittered inputs.
struct Triple {
  at::Tensor actual;
  at::Tensor exact;
  at::Tensor probed;
};

double error_of_integers(const Call& call, const Triple& result) {
  if (result.actual.equal(result.exact)) return 0;
  const std::optional<at::Tensor> picked = selected(call, result.actual);
  const bool right = picked ? picked->nan_to_num().equal(selected(call, result.exact)->nan_to_num())
                            : ((result.actual == result.exact) | (result.exact != result.probed)).all().item<bool>();
  return right ? 0 : std::numeric_limits<double>::infinity();
}

/// Of the kernel's error, of what the probe has moved, and of the exact result.
std::vector<at::Tensor> lengths_in(const Triple& result) {
  return {(result.actual.to(at::kDouble) - result.exact).norm(), (result.probed - result.exact).norm(),
          result.exact.norm()};
}

/// A distance of `excused` is not counted.
double error_of_floats(Triple result, std::vector<double> lengths, Precision precision, double excused) {
  const bool half = result.actual.scalar_type() == at::kHalf;
  if (!std::isfinite(lengths[0] + lengths[1])) {
    // Where float16 comes near its limit, a partial sum may pass it. What NaN spreads to differs between kernels.
    const double limit = half ? 65'504.0 / 16 : std::numeric_limits<float>::max();
    const bool overflows = !(result.exact.nan_to_num(INFINITY).abs() < limit).all().item<bool>();
    const at::Tensor finite = result.actual.isfinite();
    if ((result.exact.isinf() & finite).any().item<bool>() || (!overflows && !finite.all().item<bool>())) {
      return std::numeric_limits<double>::infinity();
    }
    const at::Tensor judged = finite & result.exact.isfinite() & result.probed.isfinite();
    for (at::Tensor* each : {&result.actual, &result.exact, &result.probed}) *each = each->masked_select(judged);
    lengths = numbers_in(lengths_in(result));
  }
  const double underflow = (half ? 0x1p-24 : 0x1p-126) * std::sqrt(static_cast<double>(result.exact.numel()));
  const double distance = lengths[0] - underflow - excused;
  if (distance <= 0) return 0;
  const double sensitivity = lengths[1] / tolerance::kKernelJitter;
  return distance / (eps(precision) * (lengths[2] + sensitivity));
}

/// How far a fused Adam's bias correction can move the parameters. No probe shows it, as the rounding is within.
double bias_correction_error(const Call& call, const at::Tensor& before, const at::Tensor& exact) {
  double memory = 0;
  for (const char* name : {"beta1", "beta2"}) {
    const c10::IValue* beta = argument_named(call, name);
    if (beta != nullptr && beta->isDouble()) memory = std::max(memory, tolerance::memory_of(beta->toDouble()));
  }
  return memory == 0 ? 0 : tolerance::of_decay(memory) * (exact - before).nan_to_num(0, 0, 0).norm().item<double>();
}

/// The formats to which a kernel may have rounded the numbers among its arguments; nothing for none.
std::vector<std::optional<at::ScalarType>> number_formats(const Call& call, const std::vector<at::Tensor>& returned) {
  if (decides(call, returned)) return {dtype_of(coarsest(tensors_in(call.arguments)))};
  // CUDA's fused Adam rounds β to float32, and only then forms 1 − β. At 0.999 that is 108 eps of the second moment.
  if (std::ranges::any_of(call.arguments, &c10::IValue::isDouble)) return {std::nullopt, at::kFloat};
  return {std::nullopt};
}

/// Roughly, the most terms that can add up to one element of the result.
double terms_of(const Call& call, const std::vector<at::Tensor>& inputs, const at::Tensor& result, bool in_place) {
  if (call.op.hasTag(at::Tag::pointwise) || (in_place && call.arguments.front().isList())) return 1;
  std::int64_t most = 1;
  for (const at::Tensor& input : inputs) {
    most = std::max(most, input.numel() / result.numel());
    // A contraction runs over some of one operand's axes, and at least one is left over.
    if (input.dim() > 1 && input.numel() > 0) most = std::max(most, input.numel() / std::ranges::min(input.sizes()));
  }
  return static_cast<double>(most);
}

bool is_norm(const Call& call) {
  const std::string& name = call.op.schema().name();
  return name == "aten::norm" || name == "aten::linalg_vector_norm" || name == "aten::_foreach_norm";
}

bool uses_tf32(const Call& call, const at::Tensor& result) {
  const std::string& name = call.op.schema().name();
  return result.is_cuda() && ((name.ends_with("mm") && at::globalContext().allowTF32CuBLAS()) ||
                              (name.find("convolution") != std::string::npos && at::globalContext().allowTF32CuDNN()));
}

bool is_input_under_out(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments, std::size_t place) {
  const auto is_written = [&](std::size_t which) { return schema.is_mutable({c10::SchemaArgType::input, which}); };
  if (!schema.is_mutable() || !arguments[place].isTensor() || is_written(place)) return false;
  for (std::size_t other = 0; other < arguments.size(); ++other) {
    if (arguments[other].isTensor() && is_written(other) &&
        arguments[other].toTensor().is_alias_of(arguments[place].toTensor()))
      return true;
  }
  return false;
}

/// One tensor that a call has returned, or has among its arguments.
struct Outcome {
  std::size_t place;  ///< among the arguments and then the results
  std::size_t index;  ///< within a list
  Triple result;
  at::Tensor before;  ///< of an argument
};

/// `after` and `returned` are the kernel's results; `exact` and `probed` hold the same two, end to end.
std::vector<Outcome> outcomes_of(const Call& call, c10::ArrayRef<c10::IValue> after,
                                 c10::ArrayRef<c10::IValue> returned, const Values& exact, const Values& probed) {
  std::vector<Outcome> outcomes;
  for (std::size_t place = 0; place < exact.size(); ++place) {
    const bool argument = place < after.size();
    const std::vector<at::Tensor> actuals = tensors_in(argument ? after[place] : returned[place - after.size()]);
    const std::vector<at::Tensor> exacts = tensors_in(exact[place]);
    const std::vector<at::Tensor> probes = tensors_in(probed[place]);
    const std::vector<at::Tensor> befores = tensors_in(argument ? call.arguments[place] : c10::IValue());
    for (std::size_t i = 0; i < std::min({actuals.size(), exacts.size(), probes.size()}); ++i) {
      const Triple result{.actual = actuals[i].detach(), .exact = exacts[i], .probed = probes[i]};
      const bool floats = result.actual.is_floating_point();
      // Bytes are a kernel's workspace, and attention returns generator states that it never wrote.
      const bool opaque =
          result.actual.scalar_type() == at::kByte || (!floats && call.op.hasTag(at::Tag::nondeterministic_seeded));
      if (opaque || result.actual.numel() == 0 || result.actual.is_sparse() ||
          result.actual.sizes() != result.exact.sizes() || result.exact.sizes() != result.probed.sizes()) {
        continue;
      }
      // The rerun has separate copies of a tensor that is both an input and `out`.
      if (argument && is_input_under_out(call.op.schema(), after, place)) continue;
      outcomes.push_back({place, i, result, argument ? befores[i] : at::Tensor()});
    }
  }
  return outcomes;
}

/// Without the arguments that neither the kernel nor the rerun has changed.
std::vector<Outcome> changed_among(std::vector<Outcome> outcomes) {
  const auto same = [](const at::Tensor& one, const at::Tensor& other) {
    return one.is_cpu() ? at::scalar_tensor(one.equal(other), at::kBool) : one.eq(other).all();
  };
  std::vector<at::Tensor> unchanged;
  for (const auto& [place, index, result, before] : outcomes) {
    unchanged.push_back(before.defined() && before.sizes() == result.actual.sizes()
                            ? same(before, result.actual) & same(before.to(result.exact.scalar_type()), result.exact)
                            : at::scalar_tensor(false, at::kBool));
  }
  const std::vector<double> flags = numbers_in(unchanged);
  std::vector<Outcome> changed;
  for (std::size_t i = 0; i < outcomes.size(); ++i) {
    if (flags[i] == 0) changed.push_back(std::move(outcomes[i]));
  }
  return changed;
}

/// It waits for a device twice, however many tensors the call has.
Accuracy worst_result(const Call& call, c10::ArrayRef<c10::IValue> after, c10::ArrayRef<c10::IValue> returned,
                      const Values& exact, const Values& probed) {
  const std::vector<at::Tensor> inputs = tensors_in(call.arguments);
  const Precision precision = std::max(coarsest(inputs), coarsest(tensors_in(returned)));
  const std::vector<Outcome> outcomes = changed_among(outcomes_of(call, after, returned, exact, probed));
  std::vector<at::Tensor> wanted;
  for (const Outcome& each : outcomes) {
    if (each.result.actual.is_floating_point()) std::ranges::copy(lengths_in(each.result), std::back_inserter(wanted));
  }
  const std::vector<double> lengths = numbers_in(wanted);
  auto next = lengths.begin();
  Accuracy worst;
  for (const auto& [place, index, result, before] : outcomes) {
    const bool argument = before.defined();
    const bool floats = result.actual.is_floating_point();
    const Precision format = uses_tf32(call, result.actual) ? std::max(precision, Precision::Tf32) : precision;
    const double excused = argument && place == 0 ? bias_correction_error(call, before, result.exact) : 0;
    const double error =
        floats ? error_of_floats(result, {next, next + 3}, format, excused) : error_of_integers(call, result);
    next += floats ? 3 : 0;
    double bound = tolerance::kernel(format, terms_of(call, inputs, result.actual, argument));
    if (is_norm(call) && inputs.at(index).is_cpu())
      bound += tolerance::absorbed(
          format, static_cast<double>(inputs[index].numel()) / static_cast<double>(result.actual.numel()));
    if (error / bound <= worst.error / worst.bound) continue;
    worst = {.result = argument ? fmt::format("argument '{}'", call.op.schema().arguments()[place].name())
                                : fmt::format("result {}", place - after.size()),
             .error = error,
             .bound = bound};
  }
  return worst;
}

}  // namespace

bool computes(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  const bool views = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
  const std::string& name = schema.name();
  return !(views || op.hasTag(at::Tag::inplace_view) || name.find("empty") != std::string::npos ||
           name == "aten::_unsafe_view" || name == "aten::_local_scalar_dense" || name == "aten::record_stream" ||
           draws(op, arguments));
}

bool rounds(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  return computes(op, arguments) && coarsest(tensors_in(arguments)) > Precision::Float64;
}

std::optional<Accuracy> rerun(const Call& call, c10::ArrayRef<c10::IValue> after, c10::ArrayRef<c10::IValue> returned) {
  const auto eight_bits = [](const at::Tensor& tensor) {
    return tensor.is_floating_point() && tensor.element_size() == 1;
  };
  if (std::ranges::any_of(tensors_in(after), eight_bits) || std::ranges::any_of(tensors_in(returned), eight_bits))
    return std::nullopt;
  static const Jitter kFresh(/*key=*/0, tolerance::kKernelJitter);
  Jitter jitter = kFresh;
  try {
    Accuracy best{.error = std::numeric_limits<double>::infinity()};
    const auto looks_bad = [&] { return best.error > best.bound / 2; };
    for (const std::optional<at::ScalarType> numbers : number_formats(call, tensors_in(returned))) {
      if (!looks_bad()) break;
      const Values exact = results_of(call.op, widened(call, numbers, nullptr));
      // One probe can leave a sum nearly unmoved by chance, so a result that looks bad gets more.
      for (int probe = 0; probe < kMostProbes && looks_bad(); ++probe) {
        const Accuracy found =
            worst_result(call, after, returned, exact, results_of(call.op, widened(call, numbers, &jitter)));
        if (found.error / found.bound <= best.error / best.bound) best = found;
      }
    }
    return best;
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

}  // namespace lockstep
