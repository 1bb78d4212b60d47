// The Python that has called lockstep.diff_call. It runs both sides and holds their tensors;
// python/lockstep/_calls/answers.py is the other end.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "harness/core/judge/judge.hpp"
#include "harness/core/rules/layer_tensors.hpp"

namespace lockstep {

/// An example, or an input that is derived from one.
struct CallInput {
  enum class Kind : std::uint8_t { Given, Again, Strides, Size, Larger, Smaller, Weights, Overlap, Timed };

  std::int64_t place = 0;  ///< in the caller's list
  std::int64_t draw = 0;   ///< of its values
  std::int64_t example = 0;
  Kind kind = Kind::Given;
  std::string words;

  [[nodiscard]] bool is_rescaled() const { return kind == Kind::Larger || kind == Kind::Smaller; }
  [[nodiscard]] CallInput redrawn(std::int64_t times) const;
};

/// Three calls on one input. Its tensors can be measured until the next request.
struct CallTrial {
  Record truth;
  Record own;
  Record candidate;
  Decisions decisions;
  Precision format = Precision::Float32;
  nlohmann::json facts;

  [[nodiscard]] LayerStep step() const { return {.truth = truth, .own = own, .candidate = candidate}; }
};

/// A side has raised an exception.
struct Refusal : std::runtime_error {
  Refusal(std::string side, const std::string& traceback) : std::runtime_error(traceback), role(std::move(side)) {}

  std::string role;
};

/// Each request may throw a Refusal.
class Caller {
 public:
  Caller(int channel, std::string room, bool adopts_state);

  [[nodiscard]] const nlohmann::json& facts() const { return facts_; }
  [[nodiscard]] std::vector<CallInput> inputs() const;

  /// The sides as they are, unwatched.
  [[nodiscard]] CallTrial whole(const CallInput& input) const;
  /// The same, but the reference in the candidate's format has arguments that are moved by a rounding.
  [[nodiscard]] CallTrial jittered(const CallInput& input) const;
  /// The results that have few elements, joined over several draws.
  [[nodiscard]] CallTrial pooled(const CallInput& input) const;
  /// With cuts. Given a `reach`, the reference takes over only those within that share of its own.
  [[nodiscard]] CallTrial by_layers(const CallInput& input, double reach) const;
  /// The seconds of each repetition, the peaks of memory, and one of the timed calls.
  [[nodiscard]] nlohmann::json race() const;

 private:
  [[nodiscard]] nlohmann::json ask(const nlohmann::json& request) const;
  [[nodiscard]] CallTrial trial(const char* work, const CallInput& input, double reach = 0) const;

  int channel_;
  std::string room_;
  nlohmann::json facts_;
};

}  // namespace lockstep
