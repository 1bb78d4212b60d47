#include "harness/judge/gap.hpp"

#include <cstring>

namespace lockstep {
namespace {

/// The share of a gap that may remain after scaling; a cosine near 1 alone would accept any small difference.
constexpr double kResidualShare = 0.03;

template <class T>
const T* elements(const Array& array) {
  return static_cast<const T*>(array.data.get());
}

double element(const Array& array, std::size_t index) {
  if (array.type == Array::Type::Float64) return elements<double>(array)[index];
  if (array.type == Array::Type::Float32) return elements<float>(array)[index];
  return static_cast<double>(elements<std::int64_t>(array)[index]);
}

template <class T, bool kFromOrigin>
Gap measure_vectorised(const T* reference, const T* candidate, const T* origin, std::size_t size) {
  double rr = 0;
  double cc = 0;
  double dd = 0;
  double dr = 0;
  double oo = 0;
#pragma omp simd reduction(+ : rr, cc, dd, dr, oo) simdlen(8)
  for (std::size_t i = 0; i < size; ++i) {
    const double o = kFromOrigin ? origin[i] : 0;
    const double r = reference[i] - o;
    const double c = candidate[i] - o;
    const double d = static_cast<double>(candidate[i]) - reference[i];
    rr += r * r;
    cc += c * c;
    dd += d * d;
    dr += d * r;
    oo += o * o;
  }
  return {.reference_squares = rr,
          .candidate_squares = cc,
          .difference_squares = dd,
          .along = dr,
          .origin_squares = oo,
          .elements = size};
}

template <class T>
Gap measure_as(const Array& reference, const Array& candidate, const Array* origin) {
  const T* r = elements<T>(reference);
  const T* c = elements<T>(candidate);
  return origin != nullptr ? measure_vectorised<T, true>(r, c, elements<T>(*origin), reference.size())
                           : measure_vectorised<T, false>(r, c, r, reference.size());
}

Gap measure_each(const Array& reference, const Array& candidate, const Array* origin) {
  Gap gap;
  for (std::size_t i = 0, size = reference.size(); i < size; ++i) {
    const double r = element(reference, i);
    const double c = element(candidate, i);
    const double o = origin != nullptr && std::isfinite(element(*origin, i)) ? element(*origin, i) : 0;
    if (std::isfinite(r) && std::isfinite(c)) {
      gap += measure_vectorised<double, true>(&r, &c, &o, 1);
    } else if (std::isnan(r) && std::isnan(c)) {
      ++gap.nan_on_both_sides;
    } else if (r != c) {
      ++gap.non_finite_on_one_side;
    }
  }
  return gap;
}

}  // namespace

double Gap::relative() const {
  if (difference_squares == 0) return 0;
  return distance() / (reference_squares > 0 ? reference() : candidate());
}

std::optional<double> Gap::factor() const {
  if (reference_squares == 0 || difference_squares == 0) return std::nullopt;
  // Fitted on the difference, so that a factor of 1 + 1e-12 does not cancel away.
  const double excess = along / reference_squares;
  const double residual_squares = difference_squares - (excess * along);
  if (excess <= -1 || residual_squares > kResidualShare * kResidualShare * difference_squares) return std::nullopt;
  return 1 + excess;
}

Gap& Gap::operator+=(const Gap& other) {
  reference_squares += other.reference_squares;
  candidate_squares += other.candidate_squares;
  difference_squares += other.difference_squares;
  along += other.along;
  origin_squares += other.origin_squares;
  elements += other.elements;
  non_finite_on_one_side += other.non_finite_on_one_side;
  nan_on_both_sides += other.nan_on_both_sides;
  return *this;
}

Gap measure(const Array& reference, const Array& candidate, const Array* origin) {
  const Array::Type type = reference.type;
  if (type != Array::Type::Int64 && candidate.type == type && (origin == nullptr || origin->type == type)) {
    const Gap gap = type == Array::Type::Float64 ? measure_as<double>(reference, candidate, origin)
                                                 : measure_as<float>(reference, candidate, origin);
    if (std::isfinite(gap.reference_squares + gap.candidate_squares)) return gap;
  }
  return measure_each(reference, candidate, origin);
}

bool same_bits(const Array& first, const Array& second) {
  return first.type == second.type && first.shape == second.shape &&
         (first.bytes() == 0 || std::memcmp(first.data.get(), second.data.get(), first.bytes()) == 0);
}

}  // namespace lockstep
