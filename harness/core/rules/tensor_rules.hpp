#pragma once

#include <map>
#include <set>

#include "harness/core/judge/comparison.hpp"
#include "harness/core/rules/step_statistics.hpp"

namespace lockstep {

/// The formulas of the drift rules, for records that have been aligned.
class TensorRules {
 public:
  struct Assumptions {
    Formats formats;
    bool follows = false;          ///< so that no step but the first begins with drift
    bool inferred_loss = false;    ///< it may hold a factor that the gradients were later freed of
    bool smooth = false;           ///< the model has no ReLU, maximum or other decision
    bool few_samples = false;      ///< in a batch norm, whatever the size of the whole batch
    bool computed_inputs = false;  ///< the loop may have made them in the format of its passes
  };

  /// What is known of one step, besides its tensors.
  struct Circumstances {
    bool skipped = false;  ///< on either side
    bool excused = false;  ///< the forward passes may differ for a known reason
  };

  TensorRules(Assumptions assumed, const Sides& initial);

  /// `before` holds the state from which each side took the step.
  Comparisons compare(const Sides& before, const Sides& after, Circumstances circumstances);

  /// `state` is what each side evaluated from. Only a divergence counts here, since an evaluation has no later step in
  /// which to settle what is undecided.
  [[nodiscard]] Comparisons compare_evaluation(const Sides& state, const Sides& evaluated, bool excused) const;

  /// From here on, even a difference in inputs, rates or counters may follow from chaos.
  void part() { parted_ = true; }

  /// The share of all updates so far that the rounding of the parameters could hide.
  [[nodiscard]] double hidden_share() const;

 private:
  class OneStep;

  void keep_drift(const StepStatistics& found);
  /// The largest relative error of any tensor of the state up to this kind, going into the next step.
  [[nodiscard]] double largest_drift(Kind last) const;

  Assumptions assumed_;
  std::unordered_map<std::string, Gap> drift_;  ///< of each tensor of the state, going into the step
  bool parted_ = false;
  std::set<std::string> missing_;  ///< gradients that have been missing since before the runs drifted apart
  double largest_loss_ = 0;
  Gap updates_;
};

}  // namespace lockstep
