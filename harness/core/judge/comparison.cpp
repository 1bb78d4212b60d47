#include "harness/core/judge/comparison.hpp"

#include "harness/core/judge/margins.hpp"
#include "harness/core/judge/rows.hpp"

namespace lockstep {
namespace {

Gap as_they_are(const std::string& /*key*/, const Array& reference, const Array& candidate) {
  return measure(reference, candidate);
}

}  // namespace

Comparisons compare_states(const Record& reference, const Record& candidate, double allowance) {
  Comparisons rows = pair_up(reference, candidate, as_they_are);
  for (Comparison& row : rows) allow(row, reference, allowance);
  return rows;
}

Comparisons compare_initial_states(const Record& reference, const Record& candidate, Precision storage) {
  Comparisons rows = compare_states(reference, candidate, tolerance::initial(storage));
  // An optimizer may make its state of zeros at once, or at its first step.
  std::erase_if(rows, [](const Comparison& row) {
    return row.kind == Kind::OptimizerState && row.standing > Standing::Differs && row.standing < Standing::Reshaped &&
           row.gap.difference_squares == 0;
  });
  return rows;
}

Comparisons compare_replicas(const Record& record, bool with_statistics) {
  Comparisons rows;
  for (const auto& [key, array] : record) {
    if (kind_of(key) != Kind::Replica || (!with_statistics && is_statistic(key))) continue;
    // A rank may keep only its own share of the gradients.
    if (kind_of(Key::parse(key).name) == Kind::Gradient) continue;
    rows.push_back(first_look(key, record.find(Key::parse(key).name), &array, as_they_are));
  }
  return rows;
}

}  // namespace lockstep
