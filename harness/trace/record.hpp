#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <lockstep/named.hpp>
#include <memory>
#include <numeric>
#include <vector>

namespace lockstep {

/// A contiguous tensor in host memory, as the judge sees it.
struct Array {
  enum class Type : std::uint8_t { Float64, Float32, Int64 };

  Type type = Type::Float64;
  std::vector<std::int64_t> shape;
  std::shared_ptr<const void> data;

  [[nodiscard]] std::size_t size() const {
    return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies<>());
  }
  [[nodiscard]] std::size_t bytes() const { return size() * (type == Type::Float32 ? 4 : 8); }
};

/// A state or a step under trace keys, with parameters in forward order.
using Record = Named<Array>;

}  // namespace lockstep
