#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "harness/core/engine/run_spec.hpp"
#include "harness/core/system/usage_error.hpp"
#include "harness/core/trace/unjudged.hpp"

namespace lockstep {

inline constexpr std::int64_t kDefaultTimeout = 300;

inline constexpr std::int64_t kLongestTimeout = 86'400;

inline constexpr std::int64_t kDefaultSeeds = 10;
inline constexpr std::int64_t kMostSeeds = 1000;
inline constexpr std::int64_t kDefaultLearningSteps = 100;

/// Why the cases that match a glob may fail, or be slower.
struct Waiver {
  std::string cases;
  std::string reason;
};

/// A user's own allowance for some tensors of some cases.
struct Tolerance {
  std::string cases;
  std::string keys;
  double gap = 0;
  std::string reason;
};

/// Further numbers at which `bench` checks and times the cases that have members, or replicas.
struct Scaling {
  std::vector<std::int64_t> members;
  std::vector<std::int64_t> replicas;
};

/// What the user asked for: what to train, and how to judge it.
struct Options : RunSpec {
  bool strict = false;
  bool aftermath = false;  ///< a heat map will be written
  bool learning = false;
  std::int64_t seeds = kDefaultSeeds;
  std::int64_t learning_steps = kDefaultLearningSteps;
  std::vector<Waiver> known_failures;
  std::vector<Tolerance> tolerances;
  std::optional<double> max_resolution;  ///< a pass with a coarser working resolution is inconclusive
  std::set<Omission> allowed;
  bool if_available = false;               ///< a missing device skips the cases
  std::int64_t timeout = kDefaultTimeout;  ///< seconds for the ranks to answer
};

}  // namespace lockstep
