#pragma once

#include <lockstep/gtest.hpp>

#include "harness/run/check.hpp"

namespace lockstep {

/// Checks a job's modes, with one more change made from outside.
inline CaseResult check_changed(const Job& job, const std::function<void(Loop&)>& change, std::int64_t steps = 3) {
  const Fault fault{.inject = change};
  const Case chosen{.fault = &fault};
  return run_checks(
      {.job = job, .make_candidate = [&](const Job& variant) { return chosen.candidate(variant); }, .steps = steps},
      false);
}

inline CaseResult check_job(const Job& job) {
  return check_changed(job, [](Loop&) {});
}

/// As "cause at step N in tensor", or the verdict and any reason.
inline std::string outcome_of(const CaseResult& result) {
  if (const auto& finding = result.finding) {
    return fmt::format("{} at step {} in {}", id_of(finding->cause), finding->step, finding->tensor);
  }
  return passes(result.verdict) ? "pass" : fmt::format("{}: {}", name_of(result.verdict), result.reason);
}

}  // namespace lockstep
