#pragma once

#include <memory>
#include <vector>

#include "harness/core/trace/record.hpp"

namespace lockstep {

using Values = std::vector<double>;

inline Array array(const Values& values) {
  const auto held = std::make_shared<Values>(values);
  return {.shape = {static_cast<std::int64_t>(values.size())}, .data = {held, held->data()}};
}

inline Array in_float32(const Values& values) {
  Array narrow{.type = Array::Type::Float32, .shape = {static_cast<std::int64_t>(values.size())}};
  std::ranges::copy(values, narrow.allocate<float>());
  return narrow;
}

inline Values values_of(const Array& array) {
  Values values;
  for (std::size_t i = 0; i < array.size(); ++i) values.push_back(array.element(i));
  return values;
}

}  // namespace lockstep
