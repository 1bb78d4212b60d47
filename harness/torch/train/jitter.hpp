#pragma once

#include <ATen/core/Tensor.h>

#include <random>

namespace lockstep {

/// Moves each element at random by up to a share of itself, as rounding might have.
class Jitter {
 public:
  Jitter(std::int64_t key, double share);

  /// In place. Integers are left alone.
  void apply(const at::Tensor& tensor);

 private:
  std::mt19937_64 random_;
  at::Tensor drawn_;
  at::Tensor factors_;  ///< the same, on the device and in the format that was last asked for
};

}  // namespace lockstep
