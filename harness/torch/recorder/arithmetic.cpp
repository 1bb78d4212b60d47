#include "harness/torch/recorder/arithmetic.hpp"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/graph_task.h>

#include <nlohmann/json.hpp>
#include <regex>
#include <span>

#include "harness/torch/gpu/tf32.hpp"
#include "harness/torch/train/formats.hpp"
#include "harness/torch/train/operator_watch.hpp"

namespace lockstep {
namespace {

constexpr const char* kNarrowOperators = "narrow_operators";

using Values = std::span<c10::IValue>;

Values top_of(torch::jit::Stack& stack, std::size_t count) { return std::span(stack).last(count); }

bool any_tensor(Values values, const std::function<bool(const at::Tensor&)>& test) {
  bool found = false;
  for_each_tensor(c10::ArrayRef<c10::IValue>(values.data(), values.size()),
                  [&](const at::Tensor& tensor) { found = found || test(tensor); });
  return found;
}

bool is_real(const at::Tensor& tensor) {
  return tensor.is_floating_point() && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

/// Moves each element that is no whole number by 1 to 2 of its eps. Equal numbers move alike, as they round alike.
at::Tensor widened_and_moved(const at::Tensor& tensor) {
  const at::Tensor wide = tensor.to(at::kDouble);
  const at::Tensor values = wide.detach().nan_to_num();
  const at::Tensor chance = (values.abs().log() * 1e9).sin().nan_to_num();
  return wide * (1 + ((chance + chance.sign()) * (values != values.round()) * eps(precision_of(tensor.scalar_type()))));
}

/// With `moves`, the dtype is float64, and what is widened is moved too.
void cast(Values values, at::ScalarType dtype, bool moves = false) {
  const auto cast_one = [&](const at::Tensor& tensor) {
    if (!tensor.defined() || !is_real(tensor) || tensor.scalar_type() == dtype) return tensor;
    return moves && dtype == at::kDouble ? widened_and_moved(tensor) : tensor.to(dtype);
  };
  for (c10::IValue& value : values) {
    if (value.isTensor()) value = cast_one(value.toTensor());
    if (!value.isTensorList()) continue;
    std::vector<at::Tensor> tensors = value.toTensorVector();
    for (at::Tensor& tensor : tensors) tensor = cast_one(tensor);
    value = tensors;
  }
}

/// It returns new tensors, and changes none.
bool is_functional(const c10::FunctionSchema& schema) {
  return std::ranges::none_of(schema.arguments(),
                              [](const c10::Argument& argument) { return argument.alias_info() != nullptr; });
}

bool multiplies_matrices(const std::string& name) {
  static const std::regex kProducts("aten::(linear|addmm|mm|bmm|baddbmm|matmul|einsum|conv.*|lstm.*|gru.*|rnn_.*)");
  return std::regex_match(name, kProducts);
}

}  // namespace

Arithmetic::Arithmetic(const Run& run, const Header* leader) : run_(run) {
  if (!run.variation.lowered || leader == nullptr) return;
  lowered_to_ = coarsest_ = leader->precision.value_or(Precision::Float32);
  if (const std::string* names = leader->env.find(kNarrowOperators)) leaders_narrow_ = nlohmann::json::parse(*names);
}

void Arithmetic::call(const c10::OperatorHandle& op, torch::jit::Stack& stack, bool updating) {
  const bool backward = torch::autograd::get_current_graph_task_id() != -1;
  if (run_.float64) {
    call_widened(op, stack, updating || backward);
  } else if (run_.variation.lowered && !updating) {
    return call_lowered(op, stack);
  } else {
    op.callBoxed(stack);
  }
  if (!backward && !updating) note_results(op, stack);
}

/// The weights are float64. Whatever meets them, or what follows from them, becomes so too.
void Arithmetic::call_widened(const c10::OperatorHandle& op, torch::jit::Stack& stack, bool updating) const {
  const c10::FunctionSchema& schema = op.schema();
  const Values arguments = top_of(stack, schema.arguments().size());
  const bool trained = any_tensor(arguments, &at::Tensor::requires_grad);
  for (std::size_t place = 0; place < arguments.size(); ++place) {
    if (schema.arguments()[place].name() != "dtype" || !arguments[place].isInt()) continue;
    // A loop may well read the memory of a float32 result that is in no graph.
    const Precision asked = precision_of(arguments[place].toScalarType());
    if (asked > Precision::Float32 || (asked == Precision::Float32 && trained && at::GradMode::is_enabled()))
      arguments[place] = at::kDouble;
  }
  const auto is_wide = [](const at::Tensor& tensor) { return is_real(tensor) && tensor.scalar_type() == at::kDouble; };
  const bool wide = any_tensor(arguments, is_wide);
  if (wide && is_functional(schema)) cast(arguments, at::kDouble, run_.variation.rounded);
  const bool in_place =
      wide && schema.name().ends_with('_') && schema.name() != "aten::copy_" && arguments.front().isTensor();
  if (in_place && arguments.front().toTensor().is_floating_point())
    cast(arguments.subspan(1), arguments.front().toTensor().scalar_type(), run_.variation.rounded);
  op.callBoxed(stack);
  // For the same reason, and since float32 is exact enough outside the graph where only the layers are judged.
  if (run_.cuts && wide && trained && !updating && !at::GradMode::is_enabled() && is_functional(schema))
    cast(top_of(stack, schema.returns().size()), at::kFloat);
}

/// An operator computes in the leader's format if the leader's did. Its results come back as float32, so the rest of
/// the loop meets no other format than it was written for.
void Arithmetic::call_lowered(const c10::OperatorHandle& op, torch::jit::Stack& stack) const {
  const c10::FunctionSchema& schema = op.schema();
  const Values arguments = top_of(stack, schema.arguments().size());
  const auto is_other = [](const at::Tensor& tensor) { return is_real(tensor) && tensor.scalar_type() != at::kFloat; };
  if (lowered_to_ == Precision::Tf32) {
    const gpu::Tf32 tensor_cores(true);
    return op.callBoxed(stack);
  }
  if (!is_functional(schema) || !any_tensor(arguments, &at::Tensor::requires_grad) || any_tensor(arguments, is_other) ||
      torch::autograd::get_current_graph_task_id() != -1 ||
      !(leaders_narrow_.contains(schema.name()) || multiplies_matrices(schema.name()))) {
    return op.callBoxed(stack);
  }
  // A normalisation layer writes to its statistics without saying so.
  cast(schema.name().ends_with("_norm") ? arguments.first(1) : arguments, dtype_of(lowered_to_));
  op.callBoxed(stack);
  cast(top_of(stack, schema.returns().size()), at::kFloat);
}

void Arithmetic::note_results(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const std::string& name = op.schema().name();
  for_each_tensor(torch::jit::last(stack, op.schema().returns().size()), [&](const at::Tensor& result) {
    if (!result.requires_grad() || result.is_leaf()) return;
    Precision format = precision_of(result.scalar_type());
    if (format > (run_.float64 ? Precision::Float64 : Precision::Float32)) narrow_.insert(name);
    if (format == Precision::Float32 && result.is_cuda() && multiplies_matrices(name)) {
      const bool by_cudnn = name.starts_with("aten::conv") || name == "aten::lstm" || name == "aten::gru" ||
                            name.starts_with("aten::rnn");
      if (by_cudnn ? at::globalContext().allowTF32CuDNN() : at::globalContext().allowTF32CuBLAS())
        format = Precision::Tf32;
    }
    coarsest_ = std::max(coarsest_, format);
  });
}

void Arithmetic::describe(Header& header) const {
  header.precision = header.setup.formats.arithmetic = std::max(header.setup.formats.storage, coarsest_);
  if (run_.float64) {
    header.narrowed_by = narrow_;
  } else {
    header.env.set(kNarrowOperators, nlohmann::json(narrow_).dump());
  }
}

}  // namespace lockstep
