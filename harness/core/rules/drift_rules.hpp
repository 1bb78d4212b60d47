#pragma once

#include <array>
#include <optional>
#include <set>

#include "harness/core/judge/rules.hpp"
#include "harness/core/rules/tensor_rules.hpp"
#include "harness/core/rules/trace_pair.hpp"

namespace lockstep {

/// The rules for two traces without probes: runs that are free, and all of version 1. Each tensor agrees, diverges or
/// is undecided, and the drift that goes into a step limits what it can show. docs/method.md sets them out. This class
/// deals with what the headers declare, and TensorRules with the numbers.
class DriftRules final : public Rules {
 public:
  /// `first` is the first step as it is stored, which tells the formats and what was recorded.
  DriftRules(TracePair pair, const Sides& initial, const Sides& first);

  /// Those that the judge should take.
  [[nodiscard]] Formats formats() const { return for_judge_; }
  [[nodiscard]] bool sees_gradients() const { return gradients_; }
  /// Updates that came along with the gradients kept may diverge, but a pass does not depend on seeing them move.
  [[nodiscard]] bool sees_parameters() const {
    return parameters_ && !pair_.declares(declared::kUpdatesOfKeptGradients);
  }

  Comparisons start(const Record& reference, const Record& candidate, Formats formats) override;
  Compared step(std::int64_t index, const Step& step, Formats formats) override;
  Comparisons evaluation(const Step& step, Formats formats) override;
  void qualify(Judgement& judgement) const override;

 private:
  /// Finds dropout masks that a run uses twice.
  class Repeats {
   public:
    std::optional<std::string> first_in(const Record& record);

   private:
    std::set<std::pair<std::string, std::int64_t>> last_;
  };

  [[nodiscard]] Sides align(const Sides& stored) const;
  /// A mask that only the candidate repeats, and dropout on one side only.
  void add_draws(const Step& step, Comparisons& rows);
  /// Whether the sides share their format, their loss scale and every bit of their outputs, so that both or neither
  /// should overflow.
  [[nodiscard]] bool overflows_alone(const Comparisons& rows) const;

  TracePair pair_;
  Sides before_;  ///< the states from which the two sides take the next step
  Formats formats_;
  Formats for_judge_;
  bool gradients_ = false;
  bool parameters_ = false;
  TensorRules tensors_;
  std::array<Repeats, 2> repeats_;
  std::string why_apart_;  ///< the first reason why the forward passes may differ
  bool skipped_alone_ = false;
};

}  // namespace lockstep
