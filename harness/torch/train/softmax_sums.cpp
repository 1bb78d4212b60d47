#include "harness/torch/train/softmax_sums.hpp"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

namespace lockstep {

void round_softmax_sums(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  static const c10::OperatorHandle softmax = c10::Dispatcher::singleton().findSchemaOrThrow("aten::softmax", "int");
  if (op != softmax) return op.callBoxed(stack);
  c10::IValue& given = torch::jit::peek(stack, 0, 3);  // input, dim, dtype
  const at::Tensor scores = given.toTensor().view_as(given.toTensor());
  const at::DeviceType device = scores.device().type();
  const bool autocast = scores.scalar_type() == at::kFloat && at::autocast::is_autocast_enabled(device);
  const at::ScalarType dtype = autocast ? at::autocast::get_autocast_dtype(device) : scores.scalar_type();
  const bool last = at::maybe_wrap_dim(torch::jit::peek(stack, 1, 3).toInt(), scores.dim()) == scores.dim() - 1;
  if (at::elementSize(dtype) != 2 || scores.dim() < 3 || !last || !scores.requires_grad()) return op.callBoxed(stack);

  given = scores;
  op.callBoxed(stack);
  const auto error = std::make_shared<at::Tensor>();
  stack.back().toTensor().register_hook([=, weights = stack.back().toTensor().detach()](const at::Tensor& gradient) {
    const at::Tensor sums = (weights.to(at::kFloat) * gradient.detach()).sum(-1, /*keepdim=*/true);
    *error = weights * (sums - sums.to(dtype));
  });
  scores.register_hook([error](const at::Tensor& gradient) { return (gradient + *error).to(gradient.dtype()); });
}

}  // namespace lockstep
