#pragma once

#include "harness/core/engine/context.hpp"
#include "harness/core/report/result.hpp"
#include "harness/core/sources/stored.hpp"

namespace lockstep {

struct CompareOptions {
  bool strict = false;
  std::vector<UserTolerance> tolerances;
  Progress progress = [](const std::string&) {};
  std::optional<Setup> setup;  ///< if the caller knows more than the headers say
  bool has_trained = false;    ///< earlier steps of these trainings have passed
  std::int64_t most_steps = kMostSteps;
  LogicBudget logic;
  /// If the default runs stay alive. Its `reach` only hears of each step that both have.
  std::optional<Turns> turns;
};

/// Judges two traces by every check that their runs allow, with a few steps of each in memory at a time. Throws
/// std::runtime_error if a file is bad, or the traces do not belong together.
CaseResult compare_traces(StoredSource& reference, StoredSource& candidate, const CompareOptions& options);
CaseResult compare_traces(const std::filesystem::path& reference, const std::filesystem::path& candidate,
                          const CompareOptions& options = {});

}  // namespace lockstep
