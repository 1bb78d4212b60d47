#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <lockstep/named.hpp>
#include <memory>
#include <numeric>
#include <optional>
#include <vector>

#include "harness/core/trace/precision.hpp"

namespace lockstep {

/// A contiguous tensor in host memory, as the judge sees it.
struct Array {
  enum class Type : std::uint8_t { Float64, Float32, Int64 };

  Type type = Type::Float64;
  std::vector<std::int64_t> shape;
  std::shared_ptr<const void> data;
  std::optional<Precision> widened_from;  ///< the format in which it was stored, if that has fewer than 32 bits

  /// Integers do not round, so they count as the finest.
  [[nodiscard]] Precision precision() const {
    return widened_from.value_or(type == Type::Float32 ? Precision::Float32 : Precision::Float64);
  }
  [[nodiscard]] double element(std::size_t index) const {
    if (type == Type::Float64) return static_cast<const double*>(data.get())[index];
    if (type == Type::Float32) return static_cast<const float*>(data.get())[index];
    return static_cast<double>(static_cast<const std::int64_t*>(data.get())[index]);
  }

  [[nodiscard]] std::size_t size() const {
    return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies<>());
  }
  [[nodiscard]] std::size_t bytes() const { return size() * (type == Type::Float32 ? 4 : 8); }
};

/// A state or a step under trace keys, with parameters in forward order.
using Record = Named<Array>;

}  // namespace lockstep
