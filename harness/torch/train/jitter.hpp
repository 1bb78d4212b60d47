#pragma once

#include <ATen/core/Tensor.h>

#include <random>

#include "harness/core/engine/run_spec.hpp"

namespace lockstep {

/// Moves each element at random by up to a share of itself, as rounding might have.
class Jitter {
 public:
  Jitter(std::int64_t key, double share);
  static Jitter of_probe(std::int64_t seed, std::int64_t step, const Variation& variation);

  /// In place. Integers are left alone.
  void apply(const at::Tensor& tensor);
  /// A copy, unless nothing would move. No element moves off or past a whole number.
  at::Tensor applied_to(const at::Tensor& tensor);

 private:
  std::mt19937_64 random_;
  at::Tensor drawn_;
  at::Tensor factors_;  ///< the same, on the device and in the format that was last asked for
};

}  // namespace lockstep
