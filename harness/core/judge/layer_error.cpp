#include "harness/core/judge/layer_error.hpp"

#include <nlohmann/json.hpp>
#include <numeric>

#include "harness/core/judge/gap.hpp"
#include "harness/core/judge/vector_units.hpp"
#include "harness/core/trace/held.hpp"

namespace lockstep {
namespace {

double element_of(const Triple::Side& side, std::size_t index) { return side.values->element(index) * side.factor; }

template <class Truth>
[[gnu::always_inline]] inline LayerError measure_finite(const Triple& triple, Range range) {
  const Truth* truth = static_cast<const Truth*>(triple.truth.values->values()) + range.begin;
  const float* own = static_cast<const float*>(triple.own.values->values()) + range.begin;
  const float* candidate = static_cast<const float*>(triple.candidate.values->values()) + range.begin;
  const double of_truth = triple.truth.factor;
  const double of_own = triple.own.factor;
  const double of_candidate = triple.candidate.factor;
  double tt = 0;
  double oo = 0;
  double cc = 0;
  double ot = 0;
  double ct = 0;
  double apart = 0;
#pragma omp simd reduction(+ : tt, oo, cc, ot, ct, apart) simdlen(8)
  for (std::size_t i = 0; i < range.count; ++i) {
    const double t = truth[i] * of_truth;
    const double o = (own[i] * of_own) - t;
    const double c = (candidate[i] * of_candidate) - t;
    tt += t * t;
    oo += o * o;
    cc += c * c;
    ot += o * t;
    ct += c * t;
    apart += (c - o) * (c - o);
  }
  return {tt, oo, cc, ot, ct, range.count, apart};
}

LayerError measure_any(const Triple& triple, Range range) {
  LayerError sums;
  for (std::size_t i = range.begin; i < range.begin + range.count; ++i) {
    const double t = element_of(triple.truth, i);
    const double o = element_of(triple.own, i) - t;
    const double c = element_of(triple.candidate, i) - t;
    // What overflows in the reference too, or is a mask of the format's lowest number, says nothing.
    if (!std::isfinite(o)) continue;
    sums += std::isfinite(c) ? LayerError{t * t, o * o, c * c, o * t, c * t, 1, (c - o) * (c - o)}
                             : LayerError{t * t, o * o, INFINITY, o * t, 0, 1, INFINITY};
  }
  return sums;
}

LayerError measure_range(const Triple& triple, Range range) {
  using enum Array::Type;
  const Array::Type truth = triple.truth.values->type;
  if (truth != Int64 && triple.own.values->type == Float32 && triple.candidate.values->type == Float32) {
    const LayerError sums = vectorised([&] {
      return truth == Float64 ? measure_finite<double>(triple, range) : measure_finite<float>(triple, range);
    });
    if (std::isfinite(sums.own_squares + sums.candidate_squares)) return sums;
  }
  return measure_any(triple, range);
}

std::size_t row_length(const std::vector<std::int64_t>& shape) {
  if (shape.size() < 2) return 1;
  if (shape.size() < 4) return shape.back();
  return std::accumulate(shape.begin() + 2, shape.end(), std::size_t{1}, std::multiplies<>());
}

/// Calls `visit` with the part of each row that lies in the slice.
void for_each_row(const Triple& triple, Slice slice, const auto& visit) {
  const std::size_t length = row_length(triple.truth.values->shape);
  const std::size_t rows = length > 0 ? triple.truth.values->size() / length : 0;
  const auto part_of = [&](std::size_t all) {
    const std::size_t begin = all * slice.place / slice.of;
    return Range{begin, (all * (slice.place + 1) / slice.of) - begin};
  };
  const Range chosen = slice.of_rows ? part_of(rows) : Range{0, rows};
  const Range columns = slice.of_rows ? Range{0, length} : part_of(length);
  for (std::size_t row = chosen.begin; row < chosen.begin + chosen.count; ++row)
    visit(Range{(row * length) + columns.begin, columns.count});
}

Operands operands_of(const Triple& triple) { return {triple.truth.values, triple.own.values, triple.candidate.values}; }

std::vector<LayerError> reduce_errors(const char* reduction, const Triple& triple, Slice slice,
                                      nlohmann::json arguments) {
  constexpr std::size_t kNumbers = 7;
  arguments.update({{"factors", {triple.truth.factor, triple.own.factor, triple.candidate.factor}},
                    {"length", row_length(triple.truth.values->shape)},
                    {"of", slice.of},
                    {"of_rows", slice.of_rows}});
  const std::vector<double> numbers = reduce(reduction, operands_of(triple), std::move(arguments));
  std::vector<LayerError> errors;
  for (std::size_t begin = 0; begin + kNumbers <= numbers.size(); begin += kNumbers) {
    const double* sums = &numbers[begin];
    errors.push_back({sums[0], sums[1], sums[2], sums[3], sums[4], static_cast<std::size_t>(sums[5]), sums[6]});
  }
  return errors;
}

struct Furthest {
  double distance = -1;
  std::size_t place = 0;
  double expected = 0;
  double value = 0;
};

Furthest furthest_in(const Triple& triple) {
  if (const Operands both{triple.truth.values, triple.candidate.values}; are_held(both)) {
    const std::vector<double> found =
        reduce("worst_element", both, {{"factors", {triple.truth.factor, triple.candidate.factor}}});
    return {found.at(0), static_cast<std::size_t>(found.at(1)), found.at(2), found.at(3)};
  }
  Furthest furthest;
  for (std::size_t i = 0, size = triple.truth.values->size(); i < size; ++i) {
    const double expected = element_of(triple.truth, i);
    const double value = element_of(triple.candidate, i);
    const double distance = std::isfinite(value) ? std::abs(value - expected) : INFINITY;
    if (std::isfinite(expected) && distance > furthest.distance) furthest = {distance, i, expected, value};
  }
  return furthest;
}

}  // namespace

LayerError& LayerError::operator+=(const LayerError& other) {
  truth_squares += other.truth_squares;
  own_squares += other.own_squares;
  candidate_squares += other.candidate_squares;
  own_along += other.own_along;
  candidate_along += other.candidate_along;
  elements += other.elements;
  apart_squares += other.apart_squares;
  return *this;
}

LayerError total_of(std::span<const LayerError> parts) {
  LayerError sums;
  for (const LayerError& part : parts) sums += part;
  return sums;
}

LayerError measure_whole(std::span<const Triple> micro_batches, Slice slice) {
  LayerError sums;
  for (const Triple& triple : micro_batches) {
    if (are_held(operands_of(triple))) {
      sums += reduce_errors("layer_blocks", triple, slice, nlohmann::json::object()).at(slice.place);
    } else if (slice.of == 1) {
      sums += measure_range(triple, {0, triple.truth.values->size()});
    } else {
      for_each_row(triple, slice, [&](Range range) { sums += measure_range(triple, range); });
    }
  }
  return sums;
}

std::vector<LayerError> measure_rows(std::span<const Triple> micro_batches, Slice slice) {
  std::vector<LayerError> rows;
  for (const Triple& triple : micro_batches) {
    if (are_held(operands_of(triple))) {
      std::ranges::copy(reduce_errors("layer_rows", triple, slice, {{"place", slice.place}}), std::back_inserter(rows));
    } else {
      for_each_row(triple, slice, [&](Range range) { rows.push_back(measure_range(triple, range)); });
    }
  }
  return rows;
}

Location::Element worst_element(std::span<const Triple> micro_batches) {
  Location::Element worst;
  double furthest = -1;
  std::int64_t earlier = 0;
  for (const Triple& triple : micro_batches) {
    const std::vector<std::int64_t>& shape = triple.truth.values->shape;
    if (const Furthest found = furthest_in(triple); found.distance > furthest) {
      furthest = found.distance;
      worst = {.index = shape, .value = found.value, .expected = found.expected};
      auto rest = static_cast<std::int64_t>(found.place);
      for (std::size_t axis = shape.size(); axis-- > 0; rest /= shape[axis]) worst.index[axis] = rest % shape[axis];
      if (!shape.empty()) worst.index[0] += earlier;
    }
    if (!shape.empty()) earlier += shape[0];
  }
  return worst;
}

}  // namespace lockstep
