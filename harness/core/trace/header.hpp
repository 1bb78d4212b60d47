#pragma once

#include <cstdint>
#include <lockstep/named.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "harness/core/trace/key.hpp"
#include "harness/core/trace/setup.hpp"
#include "harness/core/trace/unjudged.hpp"

namespace lockstep {

/// What trace.json says. docs/traces.md describes each field.
struct Header {
  static constexpr std::int64_t kVersion = 2;
  static constexpr std::int64_t kMostSteps = 1'000'000;

  std::int64_t version = kVersion;
  std::int64_t steps = 0;
  std::int64_t start = 0;
  std::vector<std::string> order;
  Named<std::string> env;
  std::set<Kind> records{Kind::Input,     Kind::Output, Kind::Loss,           Kind::Gradient, Kind::LearningRate,
                         Kind::Parameter, Kind::Buffer, Kind::OptimizerState, Kind::Ema};
  std::optional<Precision> precision;
  bool follows = false;
  std::vector<std::string> only;
  std::set<std::string> omitted;
  std::set<std::int64_t> skipped;
  std::set<std::string> declares;

  // From version 2 on.
  std::int64_t asked = 0;
  bool closed = false;  ///< a trace of version 1 counts as closed
  Setup setup;
  Named<std::string> placements;
  std::set<std::string> narrowed_by;
  std::string run;    ///< a RunSpec in JSON, if a scenario was recorded
  std::string audit;  ///< a check in JSON, if the kernels were audited
  std::string unrepeatable;
  std::vector<std::string> notes;
  std::vector<Unjudged> unjudged;  ///< what the writer knows that its run does not show
  Named<std::string> lines;        ///< in a run with cuts, the file and line at which each layer is first called
  std::set<std::string> frozen;    ///< parameters that ask for no gradient
  std::set<std::string> unheld;    ///< those that ask for one, and are in no optimizer

  /// Throws std::runtime_error, with the cause.
  static Header parse(std::string_view text);
  [[nodiscard]] std::string text() const;

  /// Whether the writer would have stored this key, had there been such a tensor.
  [[nodiscard]] bool looks_for(const std::string& key) const;
};

/// What a header can declare.
namespace declared {
inline constexpr const char* kAnyRowOrder = "any-row-order";
inline constexpr const char* kInferredLoss = "inferred-loss";
inline constexpr const char* kLocalBatchNorm = "batch-norm-per-piece";
inline constexpr const char* kAdoptedBatchNorm = "adopted-batch-norm";
inline constexpr const char* kFewSamples = "few-samples-in-batch-norm";
inline constexpr const char* kAmbiguousRows = "ambiguous-rows";
inline constexpr const char* kSmooth = "smooth";
inline constexpr const char* kOwnNoise = "own-noise";
inline constexpr const char* kReplayedNoise = "replayed-noise";
inline constexpr const char* kAdoptedInputs = "adopted-inputs";
inline constexpr const char* kHasCuts = "has-cuts";
inline constexpr const char* kUpdatesOfKeptGradients = "updates-of-kept-gradients";
inline constexpr const char* kRerun = "rerun";
inline constexpr const char* kSkipsSteps = "skips-steps";
inline constexpr const char* kCompiled = "compiled";
inline constexpr const char* kGraphless = "graphless";
inline constexpr const char* kFp8 = "fp8";
inline constexpr const char* kOtherOptimizer = "other-optimizer";
inline constexpr const char* kQuantisedState = "quantised-state";
inline constexpr const char* kRoundedEarly = "rounded-early";
inline constexpr const char* kLeaderRoundedEarly = "leader-rounded-early";
inline constexpr const char* kPassesInUpdate = "passes-in-update";
inline constexpr const char* kResting = "resting-average";
inline constexpr const char* kCopied = "copied-average";
}  // namespace declared

/// In the `env` of a reference that runs the candidate's own code: the words for the speed-ups that it went without.
inline constexpr const char* kSwitchedOff = "switched_off";

/// A copy of the weights is no average until it has moved like one.
inline bool has_moving_average(const Header& header) {
  return header.records.contains(Kind::Ema) && !header.declares.contains(declared::kResting) &&
         !header.declares.contains(declared::kCopied);
}

/// The name without what DistributedDataParallel and torch.compile put into it.
std::string unwrapped(const std::string& name);

}  // namespace lockstep
