#include "harness/core/judge/rows.hpp"

#include <algorithm>

namespace lockstep {

Comparison first_look(const std::string& key, const Array* reference, const Array* candidate, const Measure& gap_of) {
  Comparison row{.key = key, .kind = kind_of(key)};
  if (reference == nullptr || candidate == nullptr) {
    row.standing = reference != nullptr ? Standing::OnlyInReference : Standing::OnlyInCandidate;
    const Array& present = reference != nullptr ? *reference : *candidate;
    const Gap alone = measure(present, present);
    row.gap = {.difference_squares = alone.reference_squares, .elements = alone.elements};
    (reference != nullptr ? row.gap.reference_squares : row.gap.candidate_squares) = alone.reference_squares;
    if (row.kind == Kind::Gradient && alone.elements < present.size()) {
      row.standing = Standing::NonFinite;
      (reference != nullptr ? row.gap.non_finite_in_reference : row.gap.non_finite_in_candidate) =
          present.size() - alone.elements;
    }
    return row;
  }
  if (reference->shape != candidate->shape) {
    row.standing = Standing::Reshaped;
    return row;
  }
  row.gap = gap_of(key, *reference, *candidate);
  row.relative = row.gap.relative();
  const bool exact = reference->type == Array::Type::Int64 && candidate->type == Array::Type::Int64;
  if (row.gap.non_finite_in_reference + row.gap.non_finite_in_candidate > 0) {
    row.standing = Standing::NonFinite;
  } else if (row.gap.nan_on_both_sides > 0 || !std::isfinite(row.gap.reference_squares)) {
    row.standing = Standing::Invalid;
  } else if (exact ? !same_bits(*reference, *candidate) : row.gap.difference_squares > 0) {
    row.standing = Standing::Differs;
  }
  return row;
}

Comparisons pair_up(const Record& reference, const Record& candidate, const Measure& gap_of) {
  Comparisons rows;
  rows.reserve(reference.size());
  for (const auto& [key, array] : reference) {
    if (kind_of(key) != Kind::Replica) rows.push_back(first_look(key, &array, candidate.find(key), gap_of));
  }
  for (const auto& [key, array] : candidate) {
    if (reference.find(key) == nullptr && kind_of(key) != Kind::Replica) {
      rows.push_back(first_look(key, nullptr, &array, gap_of));
    }
  }
  std::ranges::stable_sort(rows, {}, &Comparison::kind);
  std::ranges::reverse(std::ranges::equal_range(rows, Kind::Gradient, {}, &Comparison::kind));
  return rows;
}

void allow(Comparison& row, const Record& reference, double allowance) {
  const Array* array = reference.find(row.key);
  if (array == nullptr || array->type == Array::Type::Int64) return;
  row.allowance = allowance;
  if (row.standing == Standing::Differs && row.relative <= allowance) row.standing = Standing::Agrees;
}

std::span<Comparison> rows_of(Comparisons& rows, Kind first, Kind last) {
  return {std::ranges::lower_bound(rows, first, {}, &Comparison::kind),
          std::ranges::upper_bound(rows, last, {}, &Comparison::kind)};
}

double typical_element(std::span<const Comparison> rows) {
  Gap whole;
  for (const Comparison& row : rows) {
    if (row.kind == Kind::Gradient) whole += row.gap;
  }
  return whole.elements > 0 ? whole.reference() / std::sqrt(static_cast<double>(whole.elements)) : 0;
}

bool loss_explains_nothing(std::span<const Comparison> rows) {
  constexpr double kWhole = 0.005;
  std::ptrdiff_t agreeing = 0;
  Gap gradient;
  bool whole_ratio = false;
  for (const Comparison& row : rows) {
    if (row.kind == Kind::Output && row.diverges()) return false;
    if (row.kind == Kind::Loss) {
      const double ratio =
          std::max(row.gap.candidate(), row.gap.reference()) / std::min(row.gap.candidate(), row.gap.reference());
      whole_ratio = std::round(ratio) > 1 && std::abs((ratio / std::round(ratio)) - 1) < kWhole;
    }
    if (row.kind != Kind::Gradient || row.gap.reference_squares == 0) continue;
    agreeing += row.standing <= Standing::Agrees ? 1 : -1;
    gradient += row.gap;
  }
  return agreeing > 0 || (whole_ratio && !gradient.factor());
}

double deviation_around(const std::string& key, const Record& state) {
  const Array* variance = key.ends_with("running_mean") ? state.find(key.substr(0, key.rfind('_')) + "_var") : nullptr;
  double sum = 0;
  for (std::size_t i = 0; variance != nullptr && i < variance->size(); ++i) sum += variance->element(i);
  return sum > 0 && std::isfinite(sum) ? std::sqrt(sum) : 0;
}

std::set<std::string> equate_zeros_with_none(std::span<Comparison> gradients) {
  std::set<std::string> unused;
  for (Comparison& row : gradients) {
    const bool one_sided = row.standing == Standing::OnlyInReference || row.standing == Standing::OnlyInCandidate;
    if (one_sided && row.gap.difference_squares == 0) {
      row.standing = Standing::Agrees;
      unused.insert(Key::parse(row.key).name);
    } else if (row.standing == Standing::Differs && row.gap.candidate_squares == 0) {
      row.standing = Standing::OnlyInReference;
    } else if (row.standing == Standing::Differs && row.gap.reference_squares == 0) {
      row.standing = Standing::OnlyInCandidate;
    }
  }
  return unused;
}

}  // namespace lockstep
