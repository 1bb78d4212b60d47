#pragma once

#include <map>
#include <set>

#include "harness/core/drift/step_statistics.hpp"
#include "harness/core/judge/comparison.hpp"

namespace lockstep {

/// The rules for two runs that no probe can visit. Each tensor agrees, is proved different, or stays open, and the
/// drift that goes into a step limits what it can prove. docs/traces.md sets them out.
class TensorRules {
 public:
  struct Terms {
    Formats formats;
    bool follows = false;        ///< so that no step but the first begins with drift
    bool inferred_loss = false;  ///< it may hold a factor that the gradients were later freed of
    bool smooth = false;         ///< the model has no ReLU, maximum or other decision
    bool few_samples = false;    ///< in a batch norm, whatever the size of the whole batch
  };

  /// What is known of one step, besides its tensors.
  struct Circumstances {
    bool skipped = false;  ///< on either side
    bool excused = false;  ///< the forward passes may differ for a known reason
  };

  TensorRules(Terms terms, const Sides& initial);

  /// `before` holds the state from which each side took the step.
  Comparisons compare(const Sides& before, const Sides& after, Circumstances circumstances);

  /// From here on, even a difference in inputs, rates or counters may follow from chaos.
  void part() { parted_ = true; }

  /// The share of all updates so far that the rounding of the parameters could hide.
  [[nodiscard]] double hidden_share() const;

 private:
  class Step;

  void keep_drift(const StepStatistics& found);

  Terms terms_;
  std::unordered_map<std::string, Gap> drift_;  ///< of each tensor of the state, going into the step
  bool parted_ = false;
  std::set<std::string> missing_;  ///< gradients that have been missing since before the runs parted
  double largest_loss_ = 0;
  Gap updates_;
};

}  // namespace lockstep
