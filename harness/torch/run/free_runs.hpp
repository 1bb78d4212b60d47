#pragma once

#include "harness/core/judge/learning.hpp"
#include "harness/torch/run/live_source.hpp"

namespace lockstep {

struct FreeRuns {
  std::int64_t seeds;
  std::int64_t steps;
};

/// Lets the candidate, the reference and a control run free on paired seeds.
Learning check_learning(const TrainingConfig& given, const MakeCandidate& make_candidate, const FreeRuns& plan,
                        const Progress& progress);

}  // namespace lockstep
