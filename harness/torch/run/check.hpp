#pragma once

#include "harness/core/judge/judge.hpp"
#include "harness/core/report/result.hpp"
#include "harness/torch/run/case.hpp"
#include "harness/torch/run/free_runs.hpp"
#include "harness/torch/train/errors.hpp"
#include "harness/torch/train/stock_draws.hpp"

namespace lockstep {

/// A training to check live. It comes with a way to make the candidate, and without its name.
struct LiveCheck {
  TrainingConfig config;
  MakeCandidate make_candidate;
  std::int64_t steps = 0;
  bool strict = false;
  std::vector<UserTolerance> tolerances;
  bool aftermath = false;  ///< a heat map will be written
  std::optional<FreeRuns> learning;
  Progress progress = [](const std::string&) {};
};

/// Why the modes do not fit the scenario, as far as trial passes show that.
SkipReason why_model_is_unfit(const TrainingConfig& config, const StockDraws& draws);

/// Vets the scenario and runs every check. An exception from the training becomes the verdict `error`.
CaseResult check_live(LiveCheck check);

/// The same, for a case.
CaseResult check_case(const Case& chosen, const Progress& progress);

/// Whether a fault was caught at its step with one of its causes, or a harmless change passed.
Expectation expectation_of(const Fault& fault, const CaseResult& result);

}  // namespace lockstep
