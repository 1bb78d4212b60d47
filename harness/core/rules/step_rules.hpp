#pragma once

#include "harness/core/judge/margins.hpp"
#include "harness/core/judge/rows.hpp"
#include "harness/core/rules/tensor_rules.hpp"

namespace lockstep {

namespace limit = tolerance::drift;

inline constexpr double kNever = std::numeric_limits<double>::infinity();

inline bool is_one_sided(const Comparison& row) {
  return row.standing == Standing::OnlyInReference || row.standing == Standing::OnlyInCandidate;
}

inline bool is_apart(const Comparison& row) { return row.standing >= Standing::Inconclusive; }

/// A row that differs agrees up to the first bound, and is inconclusive up to the second.
void settle(Comparison& row, double agreement, double proof);

/// The distance over the tensor's length, or over the length that it would have with a typical element.
double on_scale(const Gap& gap, double typical);

/// Proves those of the `suspects` different that one factor fits, if it also fits all of them together.
void prove_by_factor(const std::vector<Comparison*>& suspects, double least);

/// One step's rows, settled phase by phase.
class TensorRules::OneStep {
 public:
  OneStep(TensorRules& rules, const Sides& before, const Sides& after, const StepStatistics& found);

  Comparisons judge(Circumstances circumstances);

 private:
  std::span<Comparison> of(Kind kind) { return rows_of(rows_, kind, kind); }
  [[nodiscard]] Precision storage() const { return rules_->assumed_.formats.storage; }
  [[nodiscard]] double noise() const { return eps(precision_) + drift_; }

  [[nodiscard]] Precision stored_as(const std::string& key) const;
  [[nodiscard]] bool is_counter(const std::string& key) const;
  [[nodiscard]] Gap incoming(const std::string& key) const {
    return rules_->drift_.contains(key) ? rules_->drift_.at(key) : Gap();
  }
  [[nodiscard]] Gap outgoing(const std::string& key) const {
    return found_->gaps.contains(key) ? found_->gaps.at(key) : Gap();
  }

  // pass_rules.cpp
  [[nodiscard]] bool has_few_samples() const;
  /// Drift earns these no allowance. Inputs may follow from the model, though, so as much as it moves is inconclusive.
  void judge_exact(Comparison& row, double allowance) const;
  void judge_forward();
  /// Returns the parameters that have a gradient of zeros on one side, and none on the other.
  std::set<std::string> judge_gradients();
  void judge_loss();

  // state_rules.cpp
  /// Puts the row in terms of increments. Returns whether one side left it as it was, while the other moved it so far.
  bool stood_still(Comparison& row, double far) const;
  void judge_buffer(Comparison& row) const;
  void judge_optimizer_state(Comparison& row, const std::set<std::string>& unused) const;
  void judge_updates();
  /// A `proof` of zero says that the optimizer state has diverged.
  void judge_update(Comparison& row, const Movement& update, Precision format, double feed, double proof) const;
  void judge_average(Comparison& row) const;

  /// What chaos, or a declared difference, could have brought about is inconclusive.
  void withdraw_proofs(bool excused);

  TensorRules* rules_;
  const Sides* before_;
  const Sides* after_;
  const StepStatistics* found_;
  Precision precision_;
  Comparisons rows_;
  double drift_ = 0;  ///< the largest relative error of any parameter or buffer, going in
  std::map<std::size_t, double> drift_by_size_;
  double forward_gap_ = 0;   ///< zero only if the states and the outputs are bit-equal
  double cancellation_ = 1;  ///< how much the loss magnifies an error in the outputs
};

}  // namespace lockstep
