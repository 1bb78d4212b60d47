// The drift rules for an evaluation, and for the weights that a user would save.

#include <algorithm>

#include "harness/core/rules/step_rules.hpp"

namespace lockstep {
namespace {

/// How an exported tensor stands to the parameter of its name on the same side, within the coarser of their formats.
std::optional<Comparison> against_parameter(const std::string& key, const Record& state, const Record& evaluated) {
  const Array* trained = state.find("param/" + Key::parse(key).name);
  const Array* exported = evaluated.find(key);
  if (trained == nullptr || exported == nullptr) return std::nullopt;
  const double allowance = tolerance::of_value(std::max(trained->precision(), exported->precision()));
  return compare_states({{key, *trained}}, {{key, *exported}}, allowance).front();
}

}  // namespace

Comparisons TensorRules::compare_evaluation(const Sides& state, const Sides& evaluated, bool excused) const {
  const Precision precision = assumed_.formats.arithmetic;
  const double noise = eps(precision) + largest_drift(Kind::Ema);
  Comparisons rows = compare_states(evaluated.reference, evaluated.candidate, 0);
  for (Comparison& row : rows) {
    // Where the reference saves its parameters, so must the candidate, however far the two have drifted.
    if (row.kind == Kind::Export) {
      const auto plain = against_parameter(row.key, state.reference, evaluated.reference);
      const auto own = against_parameter(row.key, state.candidate, evaluated.candidate);
      if (plain && own && !plain->diverges()) {
        if (own->diverges() || row.standing != Standing::Identical) row = *own;
        continue;
      }
    }
    const Array* values = evaluated.reference.find(row.key);
    const bool decision = values != nullptr && values->type == Array::Type::Int64;
    settle(row, limit::agreement(precision, noise), limit::proof(precision, noise));
    if (row.standing == Standing::Inconclusive || row.standing == Standing::Invalid ||
        (row.diverges() && (parted_ || excused || decision)))
      row.standing = Standing::Unjudged;
  }
  return rows;
}

}  // namespace lockstep
