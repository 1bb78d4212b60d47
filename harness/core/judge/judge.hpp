#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "harness/core/judge/comparison.hpp"
#include "harness/core/judge/verdict.hpp"

namespace lockstep {

/// A user's own allowance for the tensors whose keys match a glob.
struct UserTolerance {
  std::string keys;
  double gap;
};

/// What a mode and its user have declared, as far as the judge must know it.
struct Terms {
  bool statistics_per_replica = false;  ///< so other replicas' running statistics may differ after a step
  std::vector<UserTolerance> overrides;
  /// A trace may lack one of these.
  bool gradients_seen = true;
  bool updates_seen = true;
};

/// Follows two runs step by step, and keeps only its tallies and the latest gaps. It sees tensors and their keys, and
/// nothing else.
class Judge {
 public:
  Judge(std::string check, Formats formats, Terms terms = {});

  /// The states that the two sides built for themselves.
  void start(const Record& reference, const Record& candidate);
  /// The candidate's state as it left the last step, and as it enters step `index`.
  void enter(std::int64_t index, const Record& left, const Record& entering);
  void step(std::int64_t index, const Step& step);
  /// The same, for a step whose tensors were compared under other rules.
  void conclude(std::int64_t index, Comparisons rows, bool skipped);
  void note_losses(const Record& reference, const Record& candidate);
  /// An evaluation after step `index`.
  void evaluation(std::int64_t index, const Step& step);

  /// From now on, some of the arithmetic is as coarse as this.
  void narrow(Precision precision);
  [[nodiscard]] Precision precision() const { return formats_.arithmetic; }

  /// Whether further steps can no longer change the verdict.
  [[nodiscard]] bool done() const { return tally_.finding.has_value() || !invalid_.empty(); }
  [[nodiscard]] Judgement judgement() const;

 private:
  void apply_overrides(Comparisons& rows) const;
  void count(std::int64_t index, const Comparisons& rows);
  void find(std::int64_t index, std::optional<Finding> finding);
  /// `open` is what to say of gaps that are neither explained nor proof, if they count.
  [[nodiscard]] std::string why_no_pass(const std::string& open) const;

  Formats formats_;
  Terms terms_;
  Judgement tally_;
  HeatMapper mapper_;
  std::set<std::string> unjudged_;
  std::int64_t gradients_ = 0;
  std::int64_t unjudged_gradients_ = 0;
  bool identical_ = true;
  bool reference_learns_ = false;
  bool reference_moves_ = false;
  std::string invalid_;
  std::string open_;
  std::optional<Finding> suspicion_;  ///< a missing gradient that is proof only if it lasts
};

/// Holds two runs of one seed to the same bits at one step.
std::optional<Finding> judge_repetition(std::int64_t index, const Record& first, const Record& second);

}  // namespace lockstep
