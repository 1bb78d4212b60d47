#pragma once

#include "harness/core/engine/source.hpp"
#include "harness/torch/run/case.hpp"

namespace lockstep {

/// Checks the cases, times those that pass, and hands each result to `add`. A case that fails at one of the further
/// numbers has that failure as its result. Throws UsageError before any work if such a number does not fit.
void bench_cases(const std::vector<Case>& cases, const Scaling& scaling, const Progress& progress,
                 const std::function<void(CaseResult)>& add);

}  // namespace lockstep
