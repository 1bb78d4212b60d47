#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <map>
#include <unordered_map>

namespace lockstep {

/// Sees by how much clip_grad_norm_ scales each gradient. Through that factor one wrong gradient would make all the
/// others differ, and a wrong factor on all of them would not show.
class Clipping {
 public:
  /// After an operator has been called. `first` and `second` were its first arguments, if they are tensors.
  void note(const c10::OperatorHandle& op, const at::Tensor& first, const at::Tensor& second,
            const torch::jit::Stack& results);
  /// For each gradient that an optimizer is about to use.
  void add(const std::string& name, const at::Tensor& gradient);
  /// The norm of those before clipping, if any was clipped.
  [[nodiscard]] std::optional<double> norm() const;

 private:
  at::Tensor clamped_;  ///< the latest scalar that could be the factor
  std::unordered_map<const c10::StorageImpl*, double> factors_;
  std::map<std::string, double> norms_;
  bool clipped_ = false;
};

}  // namespace lockstep
