#pragma once

#include <chrono>
#include <vector>

#include "harness/core/engine/source.hpp"
#include "harness/core/judge/judge.hpp"

namespace lockstep {

// The checks, as results name them. kKernelCheck and kLayersCheck are two more.
inline constexpr const char* kLogicCheck = "logic";
inline constexpr const char* kTracesCheck = "traces";
inline constexpr const char* kEndToEndCheck = "end to end";
inline constexpr const char* kBackwardCheck = "backward pass";
inline constexpr const char* kRepeatabilityCheck = "repeatability";

/// The logic check is the largest of all, so its runs may be shorter, and need not outlast it.
struct LogicBudget {
  std::int64_t steps = kMostSteps;
  std::function<void()> done = [] {};
};

/// For default runs that stay alive and take turns, so that each walk through their steps but the first costs a start.
struct Turns {
  /// Whether both have a step, which shows only when they get there.
  std::function<bool(std::int64_t index)> reach;
  /// No check needs the runs that are alive any more.
  std::function<void()> release;
};

/// What the checks of one comparison share. They get the two sides, and never their names.
struct CheckContext {
  Source* reference;
  Source* candidate;
  Setup setup;
  std::int64_t steps = 0;
  std::int64_t start = 0;    ///< the training's step with which the records begin
  bool in_lockstep = true;   ///< the reference takes each step from this candidate's state
  bool reruns = false;       ///< the sides are trainings of a user's, which lockstep runs itself
  bool has_trained = false;  ///< earlier steps have passed
  bool strict = false;
  std::vector<UserTolerance> tolerances;
  bool aftermath = false;  ///< go on for a few steps past a divergence, for its heat map
  Progress progress = [](const std::string&) {};
  /// Hears of each run that a check was left out for.
  std::function<void(Source& side, const Run&)> lacks = [](Source&, const Run&) {};
  LogicBudget logic;
  std::optional<Turns> turns;

  bool diverged = false;                         ///< in an earlier check
  std::optional<std::int64_t> wrong_in_float64;  ///< the step at which the logic diverged
  std::vector<std::string> notes;
  double overhead_seconds = 0;

  /// Books the time until the end of the scope as copying and comparing.
  class Overhead {
   public:
    explicit Overhead(CheckContext& context) : context_(&context) {}
    Overhead(const Overhead&) = delete;
    Overhead& operator=(const Overhead&) = delete;
    ~Overhead() {
      context_->overhead_seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    }

   private:
    CheckContext* context_;
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  };
};

}  // namespace lockstep
