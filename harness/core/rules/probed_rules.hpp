#pragma once

#include "harness/core/judge/rules.hpp"

namespace lockstep {

/// The rules for a reference that takes each step from the candidate's state, and updates with its gradients. A probe
/// measures what rounding does to each computed tensor. docs/method.md sets them out.
class ProbedRules : public Rules {
 public:
  explicit ProbedRules(bool statistics_per_replica = false) : statistics_per_replica_(statistics_per_replica) {}

  Comparisons start(const Record& reference, const Record& candidate, Formats formats) override;
  Compared step(std::int64_t index, const Step& step, Formats formats) override;
  Comparisons evaluation(const Step& step, Formats formats) override;

 private:
  bool statistics_per_replica_;
};

}  // namespace lockstep
