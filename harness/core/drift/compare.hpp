#pragma once

#include <functional>

#include "harness/core/judge/judge.hpp"
#include "harness/core/report/result.hpp"
#include "harness/core/trace/trace.hpp"

namespace lockstep {

struct CompareOptions {
  bool strict = false;
  std::vector<UserTolerance> overrides;
  std::function<void(const std::string& doing)> progress = [](const std::string&) {};
};

/// Judges two traces, with two steps of each in memory at a time. Throws std::runtime_error if a file is bad, or the
/// traces have nothing to compare.
CaseResult compare_traces(const Trace& reference, const Trace& candidate, const CompareOptions& options);

}  // namespace lockstep
