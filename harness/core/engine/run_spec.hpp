#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

namespace lockstep {

/// Enough for an epoch with its short batch, and most of the next.
inline constexpr std::int64_t kDefaultSteps = 5;
inline constexpr std::int64_t kDefaultUntil = 20;
inline constexpr std::int64_t kMostSteps = 1'000'000;
inline constexpr std::int64_t kLargestBatch = 4096;
inline constexpr std::int64_t kMostReplicas = 64;
inline constexpr std::int64_t kMostMembers = 16'384;

/// How a reference departs from its plain step.
struct Variation {
  int probe = 0;          ///< from 1, which seeds the jitter; 0 is the step that is judged
  double jitter = 0;      ///< each parameter, buffer and input moves by up to this share of itself
  bool lowered = false;   ///< its passes are in the candidate's arithmetic
  double loss_scale = 1;  ///< undone before clipping
  bool rounded = false;   ///< in float64, what came in narrow on this side alone moves by its own eps
  double reach = 0;       ///< if above zero, it takes over only the cuts that are within this share of its own
  bool emulated = false;  ///< each result is rounded to the candidate's format, though its dtype stays
  bool fp8 = false;       ///< it rounds the operands of the products that the candidate has in FP8
};

/// One of the runs of a training that the checks ask for. The default is the training as it ships.
struct Run {
  bool float64 = false;
  int repeat = 0;      ///< from 1, for the runs that must have the same bits
  bool cuts = false;   ///< a leader records the tensors at each cut, and a follower goes on from those
  bool eager = false;  ///< the leader goes without torch.compile
  Variation variation;

  /// The run of the candidate that this run of the reference follows.
  [[nodiscard]] Run leader() const { return {.float64 = float64 && !cuts, .cuts = cuts, .eager = eager}; }
  [[nodiscard]] bool has_only_cuts() const { return folder() == Run{.cuts = true}.folder(); }
  /// Within a trace's folder; empty for the default.
  [[nodiscard]] std::string folder() const;
};

/// With the name of a case, all that decides what it trains. Ranks, traces and other builds get it as JSON. What is
/// left open, each case decides.
struct RunSpec {
  std::int64_t seed = 0;
  std::int64_t steps = kDefaultSteps;
  std::optional<std::int64_t> batch;
  std::optional<std::int64_t> replicas;
  std::optional<std::int64_t> members;
  std::string size = "small";
  std::string device;  ///< by default the CPU, unless the mode needs a GPU
  std::string data;
  std::string fault;
  bool plant_overflow = true;  ///< not in a trace whose other side would not skip that step
  bool all_float64 = false;    ///< in place of the working precision
  std::string follow;          ///< a trace whose state, inputs and gradients the mode takes at each step
  Variation variation;         ///< of that follower
  std::string operator_log;    ///< a file for what the operators of the last step give
};

void to_json(nlohmann::json& json, const Run& run);
void from_json(const nlohmann::json& json, Run& run);
void to_json(nlohmann::json& json, const RunSpec& spec);
void from_json(const nlohmann::json& json, RunSpec& spec);

}  // namespace lockstep
