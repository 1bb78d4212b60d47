#pragma once

#include "harness/core/rules/probed_rules.hpp"
#include "harness/core/rules/trace_pair.hpp"

namespace lockstep {

/// The probed rules, for loops that hooks have recorded. What the hooks cannot vouch for is left to the drift rules,
/// which judge the same traces: the inputs, the learning rates, the replicas and the dropout masks.
class OwnLoopRules final : public ProbedRules {
 public:
  /// `cast_to` is the coarser format of the weights, if the two scripts differ in that.
  OwnLoopRules(TracePair pair, Precision cast_to) : pair_(std::move(pair)), cast_to_(cast_to) {}

  Comparisons start(const Record& reference, const Record& candidate, Formats formats) override;
  Compared step(std::int64_t index, const Step& step, Formats formats) override;
  Comparisons evaluation(const Step& step, Formats formats) override;

 private:
  /// Leaves undecided what the set-up could have caused.
  void doubt(Comparisons& rows, Formats formats) const;

  TracePair pair_;
  Precision cast_to_;
  bool excused_ = false;
};

}  // namespace lockstep
