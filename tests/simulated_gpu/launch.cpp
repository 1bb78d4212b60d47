// The CPU's kernels stand in for CUDA's. This file adds where CUDA's are known to differ, from PyTorch's source.

#include "tests/simulated_gpu/launch.hpp"

#include <ATen/ATen.h>

#include <set>

#include "harness/torch/audit/call.hpp"
#include "tests/simulated_gpu/attention.hpp"
#include "tests/simulated_gpu/devices.hpp"
#include "tests/simulated_gpu/memory.hpp"

namespace lockstep::simulated {
namespace {

using torch::jit::Stack;

constexpr std::int64_t kCublasWorkspace = 32 << 20;
constexpr std::int64_t kTuningWorkspace = 256 << 20;

Stack on_the_cpu(const c10::OperatorHandle& op, Stack arguments) {
  op.callBoxed(arguments);
  return arguments;
}

/// cuBLAS keeps a workspace for each thread and stream. cuDNN tunes each convolution once for each thread.
void take_workspace(const Launch& launch, bool convolution) {
  thread_local std::set<std::pair<c10::DeviceIndex, std::string>> known;
  const std::string use =
      convolution ? signature_of(launch.op, launch.arguments) : std::to_string(current_stream(launch.device).id());
  if (convolution && at::globalContext().deterministicCuDNN()) return;  // those plans are cached apart
  if (!known.emplace(launch.device.index(), use).second) return;
  Ledger& ledger = Ledger::of(launch.device);
  if (!convolution) return ledger.add(kCublasWorkspace);
  if (!at::globalContext().benchmarkCuDNN()) return;
  ledger.add(kTuningWorkspace);
  ledger.add(-kTuningWorkspace);
}

at::Tensor rounded_to_tf32(const at::Tensor& tensor) {
  constexpr int kLastPlace = 1 << 13;
  return ((tensor.contiguous().view(at::kInt) + (kLastPlace / 2)) & -kLastPlace).view(at::kFloat);
}

/// Tensor cores take operands of 16 bits or TF32, and add in float32.
Stack multiply(const Launch& launch, bool convolution) {
  take_workspace(launch, convolution);
  const at::ScalarType format = launch.arguments.front().toTensor().scalar_type();
  TORCH_CHECK(!at::isIntegralType(format, /*includeBool=*/true), launch.op.schema().name(),
              " on CUDA is not implemented for ", format);
  const bool tf32 = format == at::kFloat &&
                    (convolution ? at::globalContext().allowTF32CuDNN() : at::globalContext().allowTF32CuBLAS());
  if (!(tf32 || at::isReducedFloatingType(format)) || launch.op.schema().is_mutable())
    return on_the_cpu(launch.op, launch.arguments);

  Stack wide;
  for (const c10::Argument& formal : launch.op.schema().arguments()) {
    const bool added = formal.name() == "bias" || (formal.name() == "self" && launch.arguments.size() > 2);
    wide.push_back(with_tensors(launch.arguments[wide.size()], [&](const at::Tensor& operand) {
      TORCH_CHECK(operand.scalar_type() == format, "expected ", format, " but found ", operand.scalar_type());
      return tf32 && !added ? rounded_to_tf32(operand) : operand.to(at::kFloat);
    }));
  }
  Stack results = on_the_cpu(launch.op, std::move(wide));
  for (c10::IValue& result : results)
    result = with_tensors(result, [&](const at::Tensor& sum) { return sum.to(format); });
  return results;
}

/// After fused_adam_utils.cuh: every number is rounded to float32 before any arithmetic on it.
void fused_adam_in_float32(const Launch& launch) {
  const auto argument = [&](const char* name) {
    return launch.arguments[*launch.op.schema().argumentIndexWithName(name)];
  };
  const auto number = [&](const char* name) { return static_cast<float>(argument(name).toDouble()); };
  TORCH_CHECK(!argument("amsgrad").toBool() && !argument("maximize").toBool() && argument("grad_scale").isNone(),
              "the simulated GPU has only plain fused Adam");
  const float beta1 = number("beta1");
  const float beta2 = number("beta2");
  for (std::size_t i = 0; i < argument("self").toListRef().size(); ++i) {
    const auto tensor = [&](const char* name) { return argument(name).toListRef()[i].toTensor(); };
    at::Tensor parameter = tensor("self").to(at::kFloat);
    at::Tensor gradient = tensor("grads").to(at::kFloat);
    if (launch.op.schema().name() == "aten::_fused_adamw_") {
      parameter = parameter - parameter * (number("lr") * number("weight_decay"));
    } else {
      gradient = gradient + parameter * number("weight_decay");
    }
    const at::Tensor mean = tensor("exp_avgs").to(at::kFloat) * beta1 + gradient * (1 - beta1);
    const at::Tensor square = tensor("exp_avg_sqs").to(at::kFloat) * beta2 + gradient.square() * (1 - beta2);
    // CUDA's powf is documented to be a few places off. This one is off by one.
    const auto correction = [step = tensor("state_steps").item<float>()](float beta) {
      return 1 - (step == 1 ? beta : std::nextafter(std::pow(beta, step), 0.F));
    };
    const at::Tensor divisor = square.sqrt() / std::sqrt(correction(beta2)) + number("eps");
    tensor("self").copy_(parameter - mean * (number("lr") / correction(beta1)) / divisor);
    tensor("exp_avgs").copy_(mean);
    tensor("exp_avg_sqs").copy_(square);
  }
}

/// It takes no generator, so the CPU's kernel would draw from the CPU's.
Stack dropout(const Launch& launch) {
  const at::Tensor& input = launch.arguments[0].toTensor();
  if (!launch.arguments[2].toOptional<bool>().value_or(true)) return on_the_cpu(launch.op, launch.arguments);
  const double kept = 1 - launch.arguments[1].toDouble();
  const at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(kept, host_generator({}, launch.device));
  return {input * mask * (kept > 0 ? 1 / kept : 0), mask};
}

}  // namespace

bool is_cuda_only(const c10::OperatorHandle& op) { return is_simulated_attention(op); }

Stack Launch::run() const {
  static const std::set<std::string> kProducts{"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"};
  const BelowEverything plain;
  const std::string& name = op.schema().name();
  if (kProducts.contains(name)) return multiply(*this, /*convolution=*/false);
  if (name == "aten::convolution" || name == "aten::convolution_backward") return multiply(*this, /*convolution=*/true);
  if (name == "aten::native_dropout") return dropout(*this);
  if (is_simulated_attention(op)) return attend(*this);
  if ((name == "aten::_fused_adam_" || name == "aten::_fused_adamw_") && op.schema().overload_name().empty() &&
      arguments[0].toListRef()[0].toTensor().scalar_type() != at::kDouble) {
    fused_adam_in_float32(*this);
    return {};
  }
  // CUDA's softmax can widen as it goes, which autocast relies on. The CPU's cannot.
  if (const auto widens = op.schema().argumentIndexWithName("half_to_float"); widens && arguments[*widens].toBool()) {
    Stack wide = arguments;
    wide[0] = wide[0].toTensor().to(at::kFloat);
    wide[*widens] = false;
    return on_the_cpu(op, std::move(wide));
  }
  if (const auto narrows = op.schema().argumentIndexWithName("input_dtype"); narrows && !op.schema().is_mutable()) {
    Stack wide = arguments;
    wide[*narrows] = wide[0].toTensor().scalar_type();
    return {on_the_cpu(op, std::move(wide)).front().toTensor().to(arguments[*narrows].toScalarType())};
  }
  return on_the_cpu(op, arguments);
}

}  // namespace lockstep::simulated
