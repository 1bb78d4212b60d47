#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <lockstep/named.hpp>
#include <memory>
#include <numeric>
#include <optional>
#include <string_view>
#include <vector>

#include "harness/core/trace/precision.hpp"

namespace lockstep {

struct Held;

/// A contiguous tensor as the judge sees it: in host memory, or held by the run that made it.
struct Array {
  enum class Type : std::uint8_t { Float64, Float32, Int64 };

  Type type = Type::Float64;
  std::vector<std::int64_t> shape;
  std::shared_ptr<const void> data;
  std::optional<Precision> widened_from;  ///< the format in which it was stored, if that has fewer than 32 bits
  std::shared_ptr<const Held> held;       ///< in place of `data`

  /// Of a tensor that is held, this makes a copy, which the rules avoid by having it measured where it is.
  [[nodiscard]] const void* values() const { return held ? fetch() : data.get(); }

  /// Integers do not round, so they count as the finest.
  [[nodiscard]] Precision precision() const {
    return widened_from.value_or(type == Type::Float32 ? Precision::Float32 : Precision::Float64);
  }
  [[nodiscard]] double element(std::size_t index) const {
    if (type == Type::Float64) return static_cast<const double*>(values())[index];
    if (type == Type::Float32) return static_cast<const float*>(values())[index];
    return static_cast<double>(static_cast<const std::int64_t*>(values())[index]);
  }

  [[nodiscard]] std::size_t size() const {
    return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies<>());
  }
  [[nodiscard]] std::size_t bytes() const { return size() * (type == Type::Float32 ? 4 : 8); }

  /// Gives it new memory of its size, which the caller fills.
  template <class T>
  T* allocate() {
    const std::shared_ptr<double[]> memory(new double[(bytes() + 7) / 8]);
    data = memory;
    held.reset();
    return reinterpret_cast<T*>(memory.get());
  }

  [[nodiscard]] const void* fetch() const;
};

bool same_bits(const Array& first, const Array& second);

/// Sixty-four bits that stand for its type, shape and values.
inline std::uint64_t digest_of(const Array& array) {
  const std::hash<std::string_view> hash;
  const std::size_t shape =
      hash({reinterpret_cast<const char*>(array.shape.data()), array.shape.size() * sizeof(std::int64_t)});
  return hash({static_cast<const char*>(array.values()), array.bytes()}) + (3 * shape) +
         static_cast<std::size_t>(array.type) + (3 * static_cast<std::size_t>(array.precision()));
}

/// A state or a step under trace keys, with parameters in forward order.
using Record = Named<Array>;

/// The tensors whose keys `wanted` accepts.
Record only(const Record& record, const auto& wanted) {
  Record kept;
  for (const auto& [key, array] : record) {
    if (wanted(key)) kept.set(key, array);
  }
  return kept;
}

}  // namespace lockstep
