#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "harness/judge/verdict.hpp"
#include "harness/train/job.hpp"
#include "harness/train/trainer.hpp"

namespace lockstep {

using Progress = std::function<void(const std::string& doing)>;
using MakeCandidate = std::function<std::unique_ptr<Trainer>(const Job&)>;

/// What the checks of one case share. They get a way to make the candidate, and never its name.
struct Trial {
  Job job;
  MakeCandidate make_candidate;
  std::int64_t steps = 0;
  Progress progress = [](const std::string&) {};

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

/// Runs one seed twice in the working precision, and demands the same bits.
Judgement check_repeatability(Trial& trial);

/// Lets the candidate lead in this precision, while the reference takes each step from the candidate's state.
Judgement check_in_lockstep(Trial& trial, const std::string& name, Precision storage);

}  // namespace lockstep
