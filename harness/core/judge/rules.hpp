#pragma once

#include <cstdint>

#include "harness/core/judge/comparison.hpp"
#include "harness/core/judge/verdict.hpp"

namespace lockstep {

/// One step, or one evaluation, of both sides.
struct Step {
  const Record& before;  ///< the candidate's state
  const Record& reference;
  const Record& candidate;
  const Record& probe;        ///< the reference again, from jittered parameters and inputs; empty if it was not probed
  bool may_overflow = false;  ///< gradients that are not finite then mean a skipped step, and are not compared
  bool last_probe = false;    ///< no other will be tried
};

/// Decides how far apart each tensor may be. harness/core/rules has the sets of rules.
class Rules {
 public:
  struct Compared {
    Comparisons rows;
    bool skipped = false;  ///< a loss scaler left the update out
  };

  Rules() = default;
  Rules(const Rules&) = delete;
  Rules& operator=(const Rules&) = delete;
  virtual ~Rules() = default;

  /// The states that the two sides built for themselves.
  virtual Comparisons start(const Record& reference, const Record& candidate, Formats formats) = 0;
  virtual Compared step(std::int64_t index, const Step& step, Formats formats) = 0;
  virtual Comparisons evaluation(const Step& step, Formats formats) = 0;
  /// Adds what these rules know of their own limits.
  virtual void qualify(Judgement& /*judgement*/) const {}
};

}  // namespace lockstep
