#include "harness/torch/recorder/clipping.hpp"

#include <ATen/ATen.h>

#include "harness/torch/train/interceptor.hpp"

namespace lockstep {

void Clipping::note(const c10::OperatorHandle& op, const at::Tensor& first, const at::Tensor& second,
                    const torch::jit::Stack& results) {
  const std::string& name = op.schema().name();
  if (name == "aten::clamp" && first.numel() == 1) clamped_ = results.back().toTensor();
  if (name != "aten::mul_" || !second.defined() || !second.is_same(clamped_) || !first.has_storage()) return;
  const Unintercepted unseen;
  factors_[first.storage().unsafeGetStorageImpl()] = second.item<double>();
}

void Clipping::add(const std::string& name, const at::Tensor& gradient) {
  const auto factor = factors_.extract(gradient.has_storage() ? gradient.storage().unsafeGetStorageImpl() : nullptr);
  clipped_ = clipped_ || (factor && factor.mapped() > 0);
  norms_[name] = gradient.detach().to_dense().abs().to(at::kDouble).norm().item<double>() /
                 (factor && factor.mapped() > 0 ? factor.mapped() : 1);
}

std::optional<double> Clipping::norm() const {
  if (!clipped_) return std::nullopt;
  double whole = 0;
  for (const auto& [name, norm] : norms_) whole = std::hypot(whole, norm);
  return whole;
}

}  // namespace lockstep
