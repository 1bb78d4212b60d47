#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "harness/core/judge/cause.hpp"
#include "harness/core/judge/heat_map.hpp"
#include "harness/core/judge/sharpness.hpp"
#include "harness/core/trace/precision.hpp"
#include "harness/core/trace/unjudged.hpp"

namespace lockstep {

enum class Verdict : std::uint8_t { Identical, Equivalent, Diverged, Inconclusive, Skipped, Error };

constexpr std::string_view name_of(Verdict verdict) {
  return std::array{"identical", "equivalent", "diverged", "inconclusive", "skipped", "error"}.at(
      static_cast<std::size_t>(verdict));
}

constexpr bool passes(Verdict verdict) { return verdict == Verdict::Identical || verdict == Verdict::Equivalent; }

/// The first layer that diverges, when each is given the candidate's inputs. Errors are relative to a wider format.
struct Location {
  /// One tensor on the way through the two passes.
  struct Depth {
    std::string key;
    double error = 0;
    double reference_error = 0;  ///< of the reference, in the candidate's format
    double allowance = 0;
  };
  struct Element {
    std::vector<std::int64_t> index;
    double value = 0;
    double expected = 0;
  };

  std::string layer;
  bool backward = false;
  Depth first;
  Element worst;
  std::vector<Depth> depths;
  std::string neighbour;  ///< the last other layer that agrees, if the error arose after that
  std::string line;       ///< the file and line of the layer's call, if it is known
};

/// Where two runs first diverge, and why.
struct Finding {
  /// On which a call diverges.
  struct Input {
    std::string words;
    std::int64_t place = 0;  ///< among those that the caller has derived
    std::int64_t draw = 0;   ///< of its values
  };

  std::int64_t step = 0;  ///< or a call's example
  std::string tensor;
  std::string phase;  ///< reads on from "at step 3, "
  Cause cause = Cause::Unknown;
  std::optional<double> factor;       ///< candidate over reference, for a scale cause
  std::vector<std::string> evidence;  ///< sentences
  std::string advice;
  std::string saved;  ///< the file with the inputs of a failing kernel
  HeatMap map;
  double error = 0;  ///< the relative error of `tensor`, if it was measured
  std::optional<Location> location;
  std::string cured_by;  ///< a speed-up without which the candidate agrees
  std::optional<Input> input;
};

inline constexpr const char* kKernelCheck = "kernels";
inline constexpr const char* kLayersCheck = "layers";

/// Of the first steps that were judged.
struct Losses {
  static constexpr std::size_t kMostSteps = 1000;

  std::vector<double> reference;
  std::vector<double> candidate;
};

/// What one check found.
struct Judgement {
  std::string check;
  Precision precision = Precision::Float64;
  Verdict verdict = Verdict::Inconclusive;
  std::optional<Finding> finding;
  std::string reason;                ///< why it is inconclusive or skipped, and what to do
  std::optional<double> resolution;  ///< the smallest relative error of any gradient that it would have caught
  double worst_gap = 0;              ///< of any judged gradient
  double allowance_used = 0;         ///< the largest share of its allowance that any tensor took
  std::int64_t steps = 0;
  std::int64_t tensors = 0;           ///< comparisons made
  std::vector<std::string> unjudged;  ///< keys that were too noisy to judge at some step, or operators not audited
  std::vector<std::int64_t> skipped_steps;  ///< whose gradients overflowed
  Losses losses;
  std::string remedy;          ///< for one who compares traces: what to record next, if it is inconclusive
  bool only_open = false;      ///< it would pass, but for what is `open`, or for its `omissions`
  bool same_passes = false;    ///< every bit agrees but those of the updates, which were judged sharply
  bool sound_updates = false;  ///< in most steps, it saw parameters of 16 bits get their updates
  std::set<std::string> open;  ///< those of `unjudged` that differ by more than rounding should leave, without proof
  std::string why_open;
  std::vector<Unjudged> omissions;             ///< whatever else it left out
  std::map<std::string, Sharpness> sharpness;  ///< of each gradient and layer
  std::set<std::string> judged_state;          ///< of the layers: the buffers, and the state that has 16 bits
};

/// Takes back the verdict of a check or a case, with its resolution.
void withdraw(auto& outcome, Verdict instead, std::string why) {
  outcome.verdict = instead;
  outcome.resolution.reset();
  outcome.reason = std::move(why);
}

}  // namespace lockstep
