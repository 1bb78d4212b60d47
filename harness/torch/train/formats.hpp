#pragma once

#include <c10/core/ScalarType.h>

#include <array>

#include "harness/core/trace/precision.hpp"

namespace lockstep {

/// The type of the tensors that hold this format.
constexpr at::ScalarType dtype_of(Precision precision) {
  return std::array{at::kDouble, at::kFloat, at::kFloat, at::kHalf, at::kBFloat16}.at(
      static_cast<std::size_t>(precision));
}

/// Integers do not round, so they count as the finest.
inline Precision precision_of(at::ScalarType dtype) {
  if (!at::isFloatingType(dtype) || dtype == at::kDouble) return Precision::Float64;
  if (dtype == at::kFloat) return Precision::Float32;
  return dtype == at::kHalf ? Precision::Float16 : Precision::BFloat16;
}

}  // namespace lockstep
