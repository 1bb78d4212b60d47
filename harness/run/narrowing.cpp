#include "harness/run/narrowing.hpp"

#include <algorithm>

#include "harness/run/operator_watch.hpp"

namespace lockstep {
namespace {

Precision precision_of(const at::Tensor& tensor) {
  if (!tensor.is_floating_point() || tensor.scalar_type() == at::kDouble) return Precision::Float64;
  if (tensor.scalar_type() == at::kFloat) return Precision::Float32;
  return tensor.scalar_type() == at::kHalf ? Precision::Float16 : Precision::BFloat16;
}

}  // namespace

Tensors Narrowing::watch(const std::function<Tensors()>& work) {
  const OperatorWatch watch([this](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    bool takes_float64 = false;
    for_each_tensor(torch::jit::last(stack, op.schema().arguments().size()), [&](const at::Tensor& input) {
      takes_float64 = takes_float64 || input.scalar_type() == at::kDouble;
    });
    op.callBoxed(stack);
    if (!takes_float64) return;
    for_each_tensor(torch::jit::last(stack, op.schema().returns().size()), [&](const at::Tensor& output) {
      if (precision_of(output) == Precision::Float64 || output.numel() == 0) return;
      const std::scoped_lock lock(mutex_);
      coarsest_ = std::max(coarsest_, precision_of(output));
      operators_.insert(op.schema().name());
    });
  });
  return work();
}

}  // namespace lockstep
