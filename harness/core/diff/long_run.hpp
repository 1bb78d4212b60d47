#pragma once

#include "harness/core/diff/round.hpp"
#include "harness/core/engine/account.hpp"

namespace lockstep {

struct LongRunOptions {
  std::int64_t first = 0;  ///< the steps before this one have passed
  std::int64_t until = 0;
  Depth depth = Depth::Traces;  ///< that those were judged to
  bool cuts_in_default = false;
  Demands demands;
};

struct LongRunResult {
  CaseResult result;
  /// Not if the training carries more from step to step than a follower can take over, so that none can be skipped.
  /// The result is then that of the first steps, with any other training that came after them.
  bool has_later_steps = false;
};

/// Gives every step the cheap checks and some the full ones, and adds that to the result of the first steps.
LongRunResult judge_long_run(const TrainingPair& pair, const LongRunOptions& options, CaseResult result);

}  // namespace lockstep
