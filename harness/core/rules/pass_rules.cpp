// The rules for what goes into the forward and backward passes, and what comes out.

#include <algorithm>

#include "harness/core/rules/step_rules.hpp"

namespace lockstep {

bool TensorRules::OneStep::has_few_samples() const {
  const auto few = [](const auto& item) {
    const Kind kind = kind_of(item.first);
    return (kind == Kind::Input || kind == Kind::Output) && !item.second.shape.empty() &&
           item.second.shape[0] <= limit::kFewSamples;
  };
  const auto statistic = [](const auto& item) { return is_statistic(item.first); };
  return rules_->assumed_.few_samples ||
         (std::ranges::any_of(after_->reference, statistic) && std::ranges::any_of(after_->reference, few));
}

void TensorRules::OneStep::judge_exact(Comparison& row, double allowance) const {
  if (is_counter(row.key)) return;
  settle(row, allowance, drift_ > 0 && row.kind == Kind::Input ? limit::agreement(precision_, noise()) : 0);
}

void TensorRules::OneStep::judge_forward() {
  double largest_output = 0;
  bool equal = drift_ == 0 && !of(Kind::Output).empty();
  for (Comparison& row : of(Kind::Output)) {
    equal = equal && row.standing == Standing::Identical;
    if (is_counter(row.key)) {  // a decision, such as a predicted class
      if (row.standing == Standing::Differs) row.standing = Standing::Unjudged;
      continue;
    }
    forward_gap_ = std::max(forward_gap_, row.relative);
    largest_output = std::max(
        largest_output, row.gap.reference() / std::sqrt(std::max<double>(1, static_cast<double>(row.gap.elements))));
    settle(row, limit::agreement(precision_, noise()), limit::proof(precision_, noise()));
  }
  if (of(Kind::Output).empty()) forward_gap_ = noise();
  if (!equal) forward_gap_ = std::max(forward_gap_, std::numeric_limits<double>::min());

  // A loss near zero is the difference of far larger numbers, and so are its gradients.
  for (const Comparison& row : of(Kind::Loss)) {
    const double loss = std::max(row.gap.reference(), std::numeric_limits<double>::min());
    rules_->largest_loss_ = std::max(rules_->largest_loss_, loss);
    cancellation_ = std::max(rules_->largest_loss_ / loss, largest_output / std::sqrt(loss));
  }
}

std::set<std::string> TensorRules::OneStep::judge_gradients() {
  const std::span<Comparison> rows = rows_of(rows_, Kind::Gradient, Kind::GradientNorm);
  const double typical = typical_element(rows);
  const double feed = forward_gap_ * cancellation_;
  const double smooth = limit::agreement(precision_, (eps(precision_) * cancellation_) + feed);
  const double least = limit::least_scale(precision_, cancellation_ * std::max(forward_gap_, eps(precision_)));
  // Without drift, or with so few bits that every step flips decisions, the usual jump counts as agreement.
  const bool jumps =
      forward_gap_ > 0 && ((rules_->assumed_.follows && !rules_->assumed_.smooth) || precision_ > Precision::Float32);
  const double agreement = jumps ? std::max(smooth, limit::usual_jump(precision_, forward_gap_)) : smooth;
  const double proof =
      forward_gap_ > 0 ? limit::jump_proof(precision_, feed) : cancellation_ * limit::jump_proof(precision_, 0);

  std::vector<Comparison*> suspects;
  Gap whole;
  for (Comparison& row : rows) {
    if (row.kind == Kind::Gradient && !is_one_sided(row)) {
      whole += row.gap;
      row.relative = on_scale(row.gap, typical);
      const bool sizeable = row.relative > row.gap.relative() / limit::kNegligibleGradient;
      if (row.relative > smooth || (sizeable && row.gap.relative() > least / 2)) suspects.push_back(&row);
    }
    const bool vanished = row.gap.candidate_squares == 0 || row.gap.reference_squares == 0;
    vanished ? settle(row, smooth, 0) : settle(row, agreement, proof);
    row.allowance = agreement;
  }
  // No batch norm comes between the loss and the first gradient, so its rounding cannot have scaled that one.
  const bool from_the_loss = !suspects.empty() && suspects.front() == rows.data();
  if (forward_gap_ == 0 || !has_few_samples() || (from_the_loss && 2 * suspects.size() > rows.size() && whole.factor()))
    prove_by_factor(suspects, least);

  const auto ratio_of = [](const Gap& gap) {
    return std::max(gap.candidate() / gap.reference(), gap.reference() / gap.candidate());
  };
  const double ratio = from_the_loss && !has_few_samples() ? std::min(ratio_of(whole), ratio_of(rows.front().gap)) : 1;
  if (precision_ > Precision::Float32 && ratio > std::max(limit::kLengthRatio, 1 + least) &&
      std::ranges::none_of(of(Kind::Output), is_apart)) {
    for (Comparison* row : suspects) {
      row->standing = std::max(row->standing, Standing::Differs);
      row->allowance = std::min(row->relative, least);
    }
  }
  return equate_zeros_with_none(of(Kind::Gradient));
}

void TensorRules::OneStep::judge_loss() {
  for (Comparison& row : of(Kind::Loss)) {
    // With the outputs at hand, the loss has only their error to answer for.
    const double feed = cancellation_ * std::max(forward_gap_, eps(precision_));
    const double proof = of(Kind::Output).empty() ? limit::proof(precision_, feed)
                                                  : limit::kSmoothProof * limit::least_scale(precision_, feed);
    settle(row, cancellation_ * limit::agreement(precision_, noise()), proof);
    const std::span<Comparison> gradients = of(Kind::Gradient);
    if (row.standing == Standing::Inconclusive && std::ranges::any_of(gradients, &Comparison::diverges) &&
        std::ranges::none_of(of(Kind::Output), is_apart) && row.relative > limit::least_scale(precision_, feed)) {
      row.standing = Standing::Differs;
    }
    if (rules_->assumed_.inferred_loss && is_apart(row) && !gradients.empty() &&
        (std::ranges::none_of(gradients, is_apart) || loss_explains_nothing(rows_))) {
      row.standing = Standing::Unjudged;
    }
  }
}

}  // namespace lockstep
