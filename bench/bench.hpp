#pragma once

#include "harness/torch/run/case.hpp"
#include "harness/torch/run/trial.hpp"

namespace lockstep {

/// Further numbers at which to check and time the cases that have members, or replicas.
struct Scaling {
  std::vector<std::int64_t> members;
  std::vector<std::int64_t> replicas;
};

/// Checks the cases, times those that pass, and hands each result to `add`. A case that fails at one of the further
/// numbers has that failure as its result. Throws UsageError before any work if such a number does not fit.
void bench_cases(const std::vector<Case>& cases, const Scaling& scaling, const Progress& progress,
                 const std::function<void(CaseResult)>& add);

}  // namespace lockstep
