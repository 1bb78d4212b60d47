#include "harness/torch/run/narrowing.hpp"

#include <algorithm>

#include "harness/torch/train/formats.hpp"
#include "harness/torch/train/operator_watch.hpp"

namespace lockstep {

Tensors Narrowing::watch(const std::function<Tensors()>& work) {
  const OperatorWatch watch([this](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    bool takes_float64 = false;
    for_each_tensor(torch::jit::last(stack, op.schema().arguments().size()), [&](const at::Tensor& input) {
      takes_float64 = takes_float64 || input.scalar_type() == at::kDouble;
    });
    op.callBoxed(stack);
    // A factory takes only the shape or the device of its argument.
    const std::string& name = op.schema().name();
    if (!takes_float64 || name.starts_with("aten::new_") || name.ends_with("_like")) return;
    for_each_tensor(torch::jit::last(stack, op.schema().returns().size()), [&](const at::Tensor& output) {
      if (precision_of(output.scalar_type()) == Precision::Float64 || output.numel() == 0) return;
      const std::scoped_lock lock(mutex_);
      found_.to = std::max(found_.to, precision_of(output.scalar_type()));
      found_.by.insert(name);
    });
  });
  return work();
}

}  // namespace lockstep
