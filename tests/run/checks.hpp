#pragma once

#include <lockstep/gtest.hpp>

#include "harness/torch/run/check.hpp"

namespace lockstep {

/// Checks a training's modes, with one more change made from outside.
inline CaseResult check_changed(const TrainingConfig& config, const std::function<void(Loop&)>& change,
                                std::int64_t steps = 3) {
  const Fault fault{.inject = change};
  const Case chosen{.fault = &fault};
  return check_live({.config = config,
                     .make_candidate = [&](const TrainingConfig& variant) { return chosen.candidate(variant); },
                     .steps = steps});
}

inline CaseResult check_config(const TrainingConfig& config) {
  return check_changed(config, [](Loop&) {});
}

/// As "cause at step N in tensor", or the verdict and any reason.
inline std::string outcome_of(const CaseResult& result) {
  if (const auto& finding = result.finding) {
    return fmt::format("{} at step {} in {}", id_of(finding->cause), finding->step, finding->tensor);
  }
  return passes(result.verdict) ? "pass" : fmt::format("{}: {}", name_of(result.verdict), result.reason);
}

}  // namespace lockstep
