#pragma once

// All that lockstep uses of functorch's internals is behind this header.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <unordered_map>

#include "harness/torch/train/interceptor.hpp"

namespace lockstep {

/// While it lives, this thread's operators run under LibTorch's vmap transform.
class Batching {
 public:
  explicit Batching(std::int64_t size);
  Batching(const Batching&) = delete;
  Batching& operator=(const Batching&) = delete;
  ~Batching();

  /// Hides the first dimension, over which operators are then mapped.
  [[nodiscard]] at::Tensor batched(const at::Tensor& stack) const;
  /// Shows it again. A result that is the same for all gets it too.
  [[nodiscard]] at::Tensor stacked(const at::Tensor& result) const;

  /// The tensor behind a batched one, and the dimension that is hidden.
  static std::optional<std::pair<at::Tensor, std::int64_t>> behind(const at::Tensor& tensor);

  /// Every operator that is handed `original` gets the batched `stack`. This stands in for functional_call, which
  /// LibTorch lacks, and needs no change to the model.
  void substitute(const at::Tensor& original, const at::Tensor& stack);

 private:
  bool batch_dense_layer(const c10::OperatorHandle& op, torch::jit::Stack& stack) const;
  void substitute_in(c10::IValue& argument) const;

  std::int64_t size_;
  std::int64_t level_;
  std::unordered_map<const c10::TensorImpl*, at::Tensor> substitutes_;
  Interceptor interceptor_;
};

}  // namespace lockstep
