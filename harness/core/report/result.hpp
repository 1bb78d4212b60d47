#pragma once

#include <cstdint>
#include <lockstep/named.hpp>
#include <optional>
#include <string>
#include <vector>

#include "harness/core/judge/learning.hpp"
#include "harness/core/judge/verdict.hpp"

namespace lockstep {

/// The median of a measurement's repetitions, and its quartiles.
struct Spread {
  double median = 0;
  double low = 0;
  double high = 0;

  static Spread of(std::vector<double> values);
};

struct Speed {
  struct Pass {
    Spread seconds;
    Spread reference_seconds;
  };

  std::string series;  ///< the case's name, and its settings that are not the default
  std::int64_t members = 1;
  std::int64_t replicas = 1;
  Spread samples_per_second;
  Spread speedup;
  std::int64_t repetitions = 0;
  std::int64_t peak_bytes = 0;                ///< on any one device of any one process
  std::optional<double> deterministic_ratio;  ///< its speed with deterministic kernels, over that without
  std::optional<std::int64_t> reference_peak_bytes;
  std::optional<std::int64_t> held_bytes;  ///< between two steps
  std::vector<Pass> passes;                ///< of a call: forward, and backward if there is one
};

/// A difference from plain training that the mode declares, and its size at step 0.
struct Departure {
  std::string what;
  double gradient = 0;  ///< relative, over the whole gradient
  double loss = 0;
};

struct Settings {
  std::int64_t seed = 0;
  std::int64_t steps = 0;
  std::int64_t batch = 0;
  std::int64_t members = 1;
  std::int64_t replicas = 1;
  bool own_devices = true;  ///< no two replicas shared one
  std::string size;
  std::string device;
  std::string data;
  std::string backend;  ///< of a distributed case
};

/// For `selftest` and known failures: what should have happened, and whether it did.
struct Expectation {
  std::string what;
  bool met = false;
  bool known_failure = false;
};

/// For `upgrade`: the two sides, and what changed.
struct Upgrade {
  struct Side {
    std::string version;
    std::optional<Spread> samples_per_second;
  };
  Side from;
  Side to;
  std::optional<Spread> speedup;  ///< of `to` over `from`, turn by turn
  std::int64_t repetitions = 0;
  std::string first_operator;  ///< whose results part
};

/// How sharp a pass is in the format that ships.
struct WorkingResolution {
  double error = 0;  ///< the smallest relative error that would have been caught; zero if every bit agrees
  Precision precision = Precision::Float64;
  bool by_layers = false;
  std::vector<std::pair<std::string, double>> tensors;  ///< each one's own figure, from the coarsest
  std::vector<std::string> coarser;                     ///< those past the limit, which `error` does not speak for
  std::vector<std::string> cancelling;                  ///< those whose figure is a share of their terms
  std::vector<std::string> in_fp8;                      ///< those that FP8 rounds, which are not among `tensors`
  double fp8_error = 0;                                 ///< the figure for those
  std::map<std::string, Sharpness> sharpness;           ///< from which `tensors` and `cancelling` follow
};

/// What a verdict covers.
struct Judged {
  std::vector<std::int64_t> steps;  ///< that got the full checks
  // Of a user's own training:
  std::int64_t parameters = 0;
  std::string average;   ///< what holds the EMA that was compared; empty if there is none
  std::string training;  ///< the file and line of its optimizer's step
  // Of a call:
  std::int64_t examples = 0;
  std::int64_t derived = 0;
  // Of a long run:
  std::int64_t checked = 0;       ///< the steps that got the cheap checks, from the first on
  Losses losses;                  ///< of both sides as they ran
  std::int64_t steps_a_loss = 1;  ///< each is a mean of so many
};

struct CaseResult {
  std::string name;
  std::string fault;
  Verdict verdict = Verdict::Error;
  std::optional<double> resolution;
  std::optional<WorkingResolution> working;  ///< it counts only with a pass
  Judged judged;
  std::vector<Unjudged> unjudged;
  std::optional<Finding> finding;
  std::string reason;  ///< for `inconclusive`, `skipped` and `error`
  std::string replay;
  std::optional<Settings> settings;
  std::vector<Judgement> checks;
  std::optional<Departure> departure;
  std::optional<Learning> learning;
  std::optional<Upgrade> upgrade;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;  ///< of mistakes that both sides share
  Named<std::string> environment;  ///< if the case ran in other programs than this, what the result should say of them
  double seconds = 0;
  double overhead_seconds = 0;  ///< spent on copying and comparing
  std::optional<Expectation> expectation;
  std::optional<Speed> speed;
  std::vector<Speed> scaling;  ///< at other numbers of members and replicas
};

/// All that a run found. Every printer reads this alone.
struct Result {
  Named<std::string> environment;
  std::vector<CaseResult> cases;
  std::optional<std::string> commit;  ///< that `bisect` found; empty if it found none

  /// One for each series that was timed.
  [[nodiscard]] std::vector<Speed> speeds() const;
};

/// A line for each group of entries that share their kind and reason.
std::vector<std::string> told(const std::vector<Unjudged>& entries);

inline constexpr int kExitError = 2;

/// Where a verdict was expected, only an unexpected one counts, and a fault that passes counts as the worst.
Verdict counted(const CaseResult& result);

int exit_status(const Result& result);

/// What `list` shows.
struct Listing {
  /// For a test runner, which hands out the GPUs.
  struct Needs {
    bool gpu = false;
    bool replicas = false;
    bool ranks = false;
  };
  struct Pair {
    std::string name;
    std::string reason;  ///< why it does not fit; empty if it does
    Needs needs;
  };
  struct Change {
    std::string name;
    std::string shown_on;
    std::string summary;
    std::vector<Cause> causes;  ///< none if it is harmless
    Needs needs;
  };
  std::int64_t gpus = 0;
  std::vector<Pair> pairs;
  std::vector<Change> changes;
};

}  // namespace lockstep
