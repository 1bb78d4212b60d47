#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "harness/core/judge/diagnosis.hpp"
#include "harness/core/judge/rules.hpp"
#include "harness/core/judge/verdict.hpp"

namespace lockstep {

/// A user's own allowance for the tensors whose keys match a glob.
struct UserTolerance {
  std::string keys;
  double gap;
};

struct JudgeOptions {
  std::vector<UserTolerance> tolerances;
  std::int64_t replicas = 0;  ///< for the advice; zero if that is not known
  /// A trace may lack one of these.
  bool gradients_seen = true;
  bool updates_seen = true;
  bool has_trained = false;  ///< in earlier steps, so these may stand still, as at the end of a schedule
};

/// Follows two runs step by step, and keeps only its tallies and the latest errors. It sees tensors and their keys, and
/// nothing else.
class Judge {
 public:
  Judge(std::string check, Formats formats, std::shared_ptr<Rules> rules, JudgeOptions options = {});

  /// The states that the two sides built for themselves.
  void start(const Record& reference, const Record& candidate);
  /// The candidate's state as it left the last step, and as it enters step `index`.
  void enter(std::int64_t index, const Record& left, const Record& entering);
  void step(std::int64_t index, const Step& step);
  /// For loops that may change their state between steps. If they diverged in this step, and entered it with other
  /// states, that is the cause.
  void blame_entering(std::int64_t index, const Record& reference, const Record& candidate);
  /// For reruns of such loops. What only the candidate changes between two steps is a divergence by itself, even if it
  /// merely rounds.
  void hold_entering(std::int64_t index, const Record& left, const Record& reference, const Record& candidate);
  /// For a recording that starts late, at step `index`. The runs have drifted by then, but an average can be no
  /// further apart than the weights that it follows.
  void hold_averages(std::int64_t index, const Record& reference, const Record& candidate);
  /// An evaluation after step `index`.
  void evaluation(std::int64_t index, const Step& step);

  /// From now on, some of the arithmetic is as coarse as this.
  void narrow(Precision precision);
  [[nodiscard]] Precision precision() const { return formats_.arithmetic; }

  /// Whether further steps can no longer change the verdict.
  [[nodiscard]] bool done() const { return tally_.finding.has_value() || !invalid_.empty(); }
  [[nodiscard]] Judgement judgement() const;

 private:
  [[nodiscard]] Surroundings surroundings() const;
  void note_losses(const Record& reference, const Record& candidate);
  void apply_tolerances(Comparisons& rows) const;
  void count(std::int64_t index, const Comparisons& rows);
  void find(std::int64_t index, std::optional<Finding> finding);
  void add_sharpness(const Comparison& row, double typical);
  /// Each is empty if that does not stand in the way of a pass.
  [[nodiscard]] std::string why_no_evidence() const;
  [[nodiscard]] std::string why_open() const;

  Formats formats_;
  std::shared_ptr<Rules> rules_;
  JudgeOptions options_;
  Judgement tally_;
  HeatMapper mapper_;
  std::set<std::string> unjudged_;
  std::int64_t gradients_ = 0;
  std::int64_t unjudged_gradients_ = 0;
  bool identical_ = true;
  bool same_passes_ = true;
  bool reference_learns_ = false;
  bool reference_moves_ = false;
  std::string invalid_;
  std::string open_;
  std::optional<Finding> suspicion_;  ///< a missing gradient that is a divergence only if it lasts
};

/// Holds two runs of one seed to the same bits at one step.
std::optional<Finding> judge_repetition(std::int64_t index, const Record& first, const Record& second);

}  // namespace lockstep
