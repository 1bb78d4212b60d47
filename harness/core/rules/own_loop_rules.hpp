#pragma once

#include <functional>
#include <unordered_map>

#include "harness/core/rules/probed_rules.hpp"
#include "harness/core/rules/step_statistics.hpp"
#include "harness/core/rules/trace_pair.hpp"

namespace lockstep {

using Distances = std::unordered_map<std::string, double>;

/// The probed rules, for loops that hooks have recorded. What the hooks cannot vouch for is left to the drift rules,
/// which judge the same traces: the initial state, the inputs, the learning rates, the replicas and the dropout masks.
class OwnLoopRules final : public ProbedRules {
 public:
  /// `early_rounding` is asked about a step of the trace in which float64 shows a difference. It says how far each
  /// tensor is moved by what was rounded before it was widened.
  OwnLoopRules(TracePair pair, std::function<Distances(std::int64_t)> early_rounding)
      : pair_(pair), early_rounding_(std::move(early_rounding)) {}

  Comparisons start(const Record& reference, const Record& candidate, Formats formats) override;
  Compared step(std::int64_t index, const Step& step, Formats formats) override;
  Comparisons evaluation(const Step& step, Formats formats) override;
  void qualify(Judgement& judgement) const override;

 private:
  void allow_early_rounding(Comparisons& rows);
  /// Leaves undecided what the set-up could have caused.
  void doubt(Comparisons& rows, const Sides& sides, Formats formats) const;

  TracePair pair_;
  std::function<Distances(std::int64_t)> early_rounding_;
  std::int64_t file_ = 0;  ///< of the step being judged
  std::string why_apart_;  ///< if its forward passes may differ
  std::string first_why_apart_;
  double rounded_early_ = 0;  ///< the largest error that was allowed for that
};

}  // namespace lockstep
