#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace lockstep {

/// Number formats, from the finest to the coarsest.
enum class Precision : std::uint8_t { Float64, Float32, Tf32, Float16, BFloat16 };

/// The distance from 1 to the next number.
constexpr double eps(Precision precision) {
  return std::array{0x1p-52, 0x1p-23, 0x1p-10, 0x1p-10, 0x1p-7}.at(static_cast<std::size_t>(precision));
}

constexpr std::string_view name_of(Precision precision) {
  return std::array{"float64", "float32", "tf32", "float16", "bfloat16"}.at(static_cast<std::size_t>(precision));
}

/// The number formats of a run.
struct Formats {
  Precision storage = Precision::Float64;     ///< of parameters and optimizer state
  Precision arithmetic = Precision::Float64;  ///< the coarsest in the forward and backward passes
  double memory = 1;  ///< of the optimizer's slowest moving average, in steps; it amplifies the rounding of the decay
};

}  // namespace lockstep
