#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "harness/core/judge/judge.hpp"
#include "harness/core/judge/learning.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/train/config.hpp"
#include "harness/torch/train/training.hpp"

namespace lockstep {

using Progress = std::function<void(const std::string& doing)>;
using MakeCandidate = std::function<std::unique_ptr<Training>(const TrainingConfig&)>;

struct FreeRuns {
  std::int64_t seeds;
  std::int64_t steps;
};

/// What the checks of one case share. They get a way to make the candidate, and never its name.
struct Trial {
  TrainingConfig config;
  MakeCandidate make_candidate;
  std::int64_t steps = 0;
  std::vector<UserTolerance> overrides;
  std::optional<FreeRuns> learning;
  Progress progress = [](const std::string&) {};
  bool aftermath = false;  ///< go on for a few steps past a divergence, for its heat map

  bool parted = false;  ///< an earlier check has proved a divergence
  std::vector<std::string> notes;
  double overhead_seconds = 0;

  /// Books the time until the end of the scope as copying and comparing.
  class Overhead {
   public:
    explicit Overhead(Trial& trial) : trial_(&trial) {}
    Overhead(const Overhead&) = delete;
    Overhead& operator=(const Overhead&) = delete;
    ~Overhead() {
      trial_->overhead_seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    }

   private:
    Trial* trial_;
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  };
};

/// Runs one seed twice in the working precision, and demands the same bits. `determinism` has heard the earlier checks.
Judgement check_repeatability(Trial& trial, const Determinism& determinism);

enum class Question : std::uint8_t {
  Logic,     ///< both sides in float64
  EndToEnd,  ///< the candidate as in production, and the reference in the format of the weights
  /// Both in the candidate's arithmetic. Where the forward passes are bit-equal, only the rounding of the backward pass
  /// can part the gradients, which is far less. Where they are not, the check is skipped, unless
  /// they were before and now part by far.
  Backward,
};

/// Lets the candidate lead, while the reference takes each step from the candidate's state.
Judgement check_in_lockstep(Trial& trial, Question question);

/// Holds the candidate's kernels, in the working precision, to float64.
Judgement check_kernels(Trial& trial);

/// Lets the candidate, the reference and a control run free on paired seeds.
Learning check_learning(const Trial& trial, const FreeRuns& plan);

}  // namespace lockstep
