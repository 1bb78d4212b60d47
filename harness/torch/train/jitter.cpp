#include "harness/torch/train/jitter.hpp"

#include <ATen/ATen.h>

#include "harness/torch/data/hash.hpp"

namespace lockstep {
namespace {

/// Drawing a number for every weight would cost more than the comparison, so tensors take windows of one draw. Its
/// length is a prime, so that no tensor's rows line up with it.
constexpr std::int64_t kWindow = 20'011;

}  // namespace

Jitter::Jitter(std::int64_t key, double share) : random_(key) {
  if (share == 0) return;
  // Not through an operator, which vmap would want to batch.
  std::vector<double> factors(2 * kWindow);

  for (double& factor : factors) factor = 1 + (share * ((static_cast<double>(random_() >> 11) * 0x1p-52) - 1));
  factors_ = drawn_ = at::tensor(factors);
}

Jitter Jitter::of_probe(std::int64_t seed, std::int64_t step, const Variation& variation) {
  return {stream_key(seed, Purpose::Jitter, step) + variation.probe - 1, variation.jitter};
}

at::Tensor Jitter::applied_to(const at::Tensor& tensor) {
  if (!drawn_.defined()) return tensor;
  at::Tensor copy = tensor.clone();
  apply(copy);
  // A label must stay 1, and a probability must not pass it.
  if (copy.is_floating_point() && !copy.is_sparse()) copy.clamp_(tensor.floor(), tensor.ceil());
  return copy;
}

void Jitter::apply(const at::Tensor& tensor) {
  if (!drawn_.defined() || !tensor.is_floating_point() || tensor.is_sparse()) return;
  const at::ScalarType dtype = at::promote_types(tensor.scalar_type(), at::kFloat);
  if (factors_.device() != tensor.device() || factors_.scalar_type() != dtype)
    factors_ = drawn_.to(tensor.device(), dtype);
  const auto start = static_cast<std::int64_t>(random_() % kWindow);
  const std::int64_t count = tensor.numel();
  const at::Tensor window = factors_.narrow(0, start, std::min(count, kWindow));
  const at::Tensor all = count <= kWindow ? window : window.repeat({(count / kWindow) + 1}).narrow(0, 0, count);
  tensor.detach().mul_(all.view(tensor.sizes()));
}

}  // namespace lockstep
