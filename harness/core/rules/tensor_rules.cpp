#include "harness/core/rules/tensor_rules.hpp"

#include <algorithm>

#include "harness/core/rules/step_rules.hpp"

namespace lockstep {

void settle(Comparison& row, double agreement, double proof) {
  row.allowance = agreement;
  if (row.standing != Standing::Differs || (row.relative > proof && row.relative > agreement)) return;
  row.standing = row.relative <= agreement ? Standing::Agrees : Standing::Inconclusive;
}

double on_scale(const Gap& gap, double typical) {
  const double scale = std::max(gap.reference(), typical * std::sqrt(static_cast<double>(gap.elements)));
  return scale > 0 ? gap.distance() / scale : gap.relative();
}

void prove_by_factor(const std::vector<Comparison*>& suspects, double least) {
  Gap joint;
  for (const Comparison* row : suspects) joint += row->gap;
  const std::optional<double> factor = joint.factor();
  if (!factor || std::abs(*factor - 1) <= least || joint.elements < limit::kFewestToFit) return;
  for (Comparison* row : suspects) {
    const std::optional<double> own = row->gap.factor();
    if (!own || std::abs(*own - 1) <= least || row->diverges()) continue;
    row->standing = Standing::Differs;
    row->relative = row->gap.relative();
    row->allowance = least;
  }
}

TensorRules::OneStep::OneStep(TensorRules& rules, const Sides& before, const Sides& after, const StepStatistics& found)
    : rules_(&rules),
      before_(&before),
      after_(&after),
      found_(&found),
      precision_(rules.assumed_.formats.arithmetic),
      rows_(pair_up(after.reference, after.candidate,
                    [&](const std::string& key, const Array&, const Array&) { return found.gaps.at(key); })) {
  drift_ = rules.largest_drift(Kind::Buffer);
  for (const auto& [key, gap] : rules.drift_) {
    if (kind_of(key) != Kind::Parameter) continue;
    double& furthest = drift_by_size_[gap.elements];
    furthest = std::max(furthest, gap.distance());
  }
}

Comparisons TensorRules::OneStep::judge(Circumstances circumstances) {
  if (circumstances.skipped)
    std::erase_if(rows_, [](const Comparison& row) { return row.kind >= Kind::Gradient && row.kind != Kind::Buffer; });
  const double computed = rules_->assumed_.computed_inputs ? limit::agreement(precision_, eps(precision_)) : 0;
  for (Comparison& row : rows_of(rows_, Kind::Input, Kind::Noise))
    judge_exact(row, std::max(computed, tolerance::of_value(stored_as(row.key))));
  for (Comparison& row : of(Kind::LearningRate))
    judge_exact(row, std::max(tolerance::rate(std::max(stored_as(row.key), storage())), limit::kRateFloor));
  judge_forward();
  const std::set<std::string> unused = judge_gradients();
  judge_loss();
  for (Comparison& row : of(Kind::Buffer)) judge_buffer(row);
  for (Comparison& row : of(Kind::OptimizerState)) judge_optimizer_state(row, unused);
  judge_updates();
  for (Comparison& row : of(Kind::Ema)) judge_average(row);
  withdraw_proofs(circumstances.excused);
  return std::move(rows_);
}

Precision TensorRules::OneStep::stored_as(const std::string& key) const {
  Precision coarsest = Precision::Float64;
  for (const Record* side : {&after_->reference, &after_->candidate}) {
    if (const Array* array = side->find(key)) coarsest = std::max(coarsest, array->precision());
  }
  return coarsest;
}

bool TensorRules::OneStep::is_counter(const std::string& key) const {
  const Array* array = after_->reference.find(key);
  return key.ends_with("/step") || (array != nullptr && array->type == Array::Type::Int64);
}

void TensorRules::OneStep::withdraw_proofs(bool excused) {
  const auto shows = [](const Comparison& row) {
    return is_apart(row) && (row.kind == Kind::Output || row.kind == Kind::Loss || row.kind == Kind::Buffer);
  };
  excused = excused && std::ranges::any_of(rows_, shows);
  std::set<std::string> missing;
  for (Comparison& row : rows_) {
    if (!row.diverges()) continue;
    const bool absent = row.kind == Kind::Gradient && is_one_sided(row);
    if (absent && (!rules_->parted_ || rules_->missing_.contains(row.key))) {
      missing.insert(row.key);
    } else if (rules_->parted_ || (excused && row.kind >= Kind::Output && row.kind != Kind::LearningRate)) {
      row.standing = Standing::Inconclusive;
    }
  }
  rules_->missing_ = std::move(missing);
}

TensorRules::TensorRules(Assumptions assumed, const Sides& initial) : assumed_(assumed) {
  keep_drift(measure_step({}, initial, assumed.formats.storage));
}

void TensorRules::keep_drift(const StepStatistics& found) {
  drift_.clear();
  for (const auto& [key, gap] : found.gaps) {
    if (is_state(kind_of(key))) drift_[key] = gap;
  }
}

double TensorRules::largest_drift(Kind last) const {
  Gap parameters;
  for (const auto& [key, gap] : drift_) {
    if (kind_of(key) == Kind::Parameter) parameters += gap;
  }
  const double typical =
      parameters.reference() / std::sqrt(std::max<double>(1, static_cast<double>(parameters.elements)));
  double largest = 0;
  for (const auto& [key, gap] : drift_) {
    if (kind_of(key) <= last && kind_of(key) != Kind::OptimizerState)
      largest = std::max(largest, on_scale(gap, typical));
  }
  return largest;
}

Comparisons TensorRules::compare(const Sides& before, const Sides& after, Circumstances circumstances) {
  const StepStatistics found = measure_step(before, after, assumed_.formats.storage);
  Comparisons rows = OneStep(*this, before, after, found).judge(circumstances);
  keep_drift(found);
  if (assumed_.follows) {
    for (auto& [key, gap] : drift_) gap.difference_squares = 0;
  } else if (std::ranges::any_of(rows, is_apart)) {
    part();
  }
  return rows;
}

double TensorRules::hidden_share() const {
  if (updates_.reference_squares == 0) return 0;
  const double rounding = tolerance::kStorageMargin * std::sqrt(updates_.rounding_squares);
  // From the same state and gradients, no more can hide than the two results differ by.
  return (assumed_.follows ? std::min(rounding, updates_.distance()) : rounding) / updates_.reference();
}

}  // namespace lockstep
