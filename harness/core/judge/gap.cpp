#include "harness/core/judge/gap.hpp"

#include "harness/core/judge/margins.hpp"
#include "harness/core/judge/vector_units.hpp"
#include "harness/core/trace/held.hpp"

namespace lockstep {
namespace {

template <class T>
const T* elements(const Array& array) {
  return static_cast<const T*>(array.values());
}

template <class T, bool kFromOrigin>
[[gnu::always_inline]] inline Gap measure_vectorised(const T* reference, const T* candidate, const T* origin,
                                                     std::size_t size) {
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
[[gnu::always_inline]] inline Gap measure_as(const Array& reference, const Array& candidate, const Array* origin,
                                             Range range) {
  const T* r = elements<T>(reference) + range.begin;
  const T* c = elements<T>(candidate) + range.begin;
  return origin != nullptr ? measure_vectorised<T, true>(r, c, elements<T>(*origin) + range.begin, range.count)
                           : measure_vectorised<T, false>(r, c, r, range.count);
}

Gap measure_floats(const Array& reference, const Array& candidate, const Array* origin, Range range) {
  return vectorised([&] {
    return reference.type == Array::Type::Float64 ? measure_as<double>(reference, candidate, origin, range)
                                                  : measure_as<float>(reference, candidate, origin, range);
  });
}

Gap measure_each(const Array& reference, const Array& candidate, const Array* origin, Range range) {
  Gap gap;
  for (std::size_t i = range.begin; i < range.begin + range.count; ++i) {
    const double r = reference.element(i);
    const double c = candidate.element(i);
    const double o = origin != nullptr && std::isfinite(origin->element(i)) ? origin->element(i) : 0;
    if (std::isfinite(r) && std::isfinite(c)) {
      gap += measure_vectorised<double, true>(&r, &c, &o, 1);
    } else if (std::isnan(r) && std::isnan(c)) {
      ++gap.nan_on_both_sides;
    } else if (r != c) {
      gap.non_finite_in_reference += std::isfinite(r) ? 0 : 1;
      gap.non_finite_in_candidate += std::isfinite(c) ? 0 : 1;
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
  if (excess <= -1 ||
      residual_squares > std::max(std::pow(tolerance::kResidualShare, 2) * difference_squares, rounding_squares))
    return std::nullopt;
  return 1 + excess;
}

Gap& Gap::operator+=(const Gap& other) {
  reference_squares += other.reference_squares;
  candidate_squares += other.candidate_squares;
  difference_squares += other.difference_squares;
  along += other.along;
  origin_squares += other.origin_squares;
  rounding_squares += other.rounding_squares;
  elements += other.elements;
  non_finite_in_reference += other.non_finite_in_reference;
  non_finite_in_candidate += other.non_finite_in_candidate;
  nan_on_both_sides += other.nan_on_both_sides;
  return *this;
}

Gap gap_in(const std::vector<double>& numbers, std::size_t begin) {
  const auto count = [&](std::size_t place) { return static_cast<std::size_t>(numbers.at(begin + place)); };
  return {.reference_squares = numbers.at(begin),
          .candidate_squares = numbers.at(begin + 1),
          .difference_squares = numbers.at(begin + 2),
          .along = numbers.at(begin + 3),
          .origin_squares = numbers.at(begin + 4),
          .elements = count(5),
          .non_finite_in_reference = count(6),
          .non_finite_in_candidate = count(7),
          .nan_on_both_sides = count(8)};
}

Gap measure(const Array& reference, const Array& candidate, const Array* origin) {
  if (const Operands all{&reference, &candidate, origin}; are_held(all)) return gap_in(reduce("gap", all));
  return measure(reference, candidate, origin, {.begin = 0, .count = reference.size()});
}

Gap measure(const Array& reference, const Array& candidate, const Array* origin, Range range) {
  const Array::Type type = reference.type;
  if (type != Array::Type::Int64 && candidate.type == type && (origin == nullptr || origin->type == type)) {
    const Gap gap = measure_floats(reference, candidate, origin, range);
    if (std::isfinite(gap.reference_squares + gap.candidate_squares)) return gap;
  }
  return measure_each(reference, candidate, origin, range);
}

}  // namespace lockstep
