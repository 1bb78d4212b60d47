#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace lockstep {

/// Input that cannot be run. The message names the flag, the value and what is allowed.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Enough for an epoch with its short batch, and most of the next.
inline constexpr std::int64_t kDefaultSteps = 5;

inline constexpr std::int64_t kDefaultTimeout = 300;

inline constexpr std::int64_t kLongestTimeout = 86'400;
inline constexpr std::int64_t kMostSteps = 1'000'000;

inline constexpr std::int64_t kMostReplicas = 64;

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

/// What the user asked for. What is left open, each case decides.
struct Options {
  std::int64_t seed = 0;
  std::int64_t steps = kDefaultSteps;
  std::optional<std::int64_t> batch;
  std::optional<std::int64_t> replicas;
  std::optional<std::int64_t> members;
  std::string size = "small";
  std::string device;  ///< by default the CPU, unless the mode needs a GPU
  std::string data;
  std::string fault;
  bool plant_overflow = true;  ///< not in a trace, whose other side would not skip that step
  bool float64 = false;        ///< for `record`, in place of the working precision
  std::string follow;          ///< a trace whose state and inputs the mode takes at each step
  std::string operator_log;    ///< a file for what the operators of the last step give
  bool strict = false;
  bool aftermath = false;  ///< a heat map will be written
  bool learning = false;
  std::int64_t seeds = kDefaultSeeds;
  std::int64_t learning_steps = kDefaultLearningSteps;
  std::vector<Waiver> known_failures;
  std::vector<Tolerance> tolerances;
  bool if_available = false;               ///< a missing device skips the cases
  std::int64_t timeout = kDefaultTimeout;  ///< seconds for the ranks to answer
};

}  // namespace lockstep
