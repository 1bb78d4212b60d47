#pragma once

#include "harness/core/engine/context.hpp"

namespace lockstep {

/// One walk through the steps of both sides.
struct Walk {
  const char* check;
  bool float64 = false;
  bool probed = true;
  /// The reference is in the candidate's arithmetic too. Where the forward passes are then bit-equal, only the rounding
  /// of the backward pass can separate the gradients, which is far less. Where they are not, the check is skipped,
  /// unless they were before and now differ by far.
  bool lowered = false;
  std::int64_t most_steps = kMostSteps;
  bool doubts = true;  ///< if not, it gives up where it would need a second probe
};

/// Lets the candidate lead and the reference follow, and hands each step to a judge.
class Drive {
 public:
  Drive() = default;
  Drive(const Drive&) = delete;
  Drive& operator=(const Drive&) = delete;
  virtual ~Drive() = default;

  /// Judges the next step. False if there is none, or nothing more to find.
  virtual bool advance() = 0;
  [[nodiscard]] virtual Judgement so_far() const = 0;
  [[nodiscard]] virtual bool has_given_up() const = 0;
  /// Goes through the steps that are left.
  virtual Judgement finish() = 0;
};

std::unique_ptr<Drive> drive(CheckContext& context, const Walk& walk, Judge judge);

/// Runs the candidate twice on one seed, and demands the same bits.
Judgement check_repeatability(CheckContext& context);

}  // namespace lockstep
