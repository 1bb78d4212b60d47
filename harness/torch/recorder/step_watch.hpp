#pragma once

#include <mutex>

#include "harness/torch/recorder/arithmetic.hpp"
#include "harness/torch/recorder/clipping.hpp"
#include "harness/torch/recorder/loop_cuts.hpp"
#include "harness/torch/recorder/replayed_draws.hpp"
#include "harness/torch/train/interceptor.hpp"

namespace lockstep {

/// What a follower needs of one step of its leader's.
struct LedStep {
  Tensors record;
  Tensors aside;  ///< what is no part of a trace: the draws, and the gradients of earlier updates in the step
};

/// While it lives, it sees this thread's operators: one step of a user's loop.
class StepWatch {
 public:
  StepWatch(const Model& model, const Run& run, Arithmetic& arithmetic, std::optional<LedStep> led);
  StepWatch(const StepWatch&) = delete;
  StepWatch& operator=(const StepWatch&) = delete;
  ~StepWatch();

  /// Keeps the gradients that an optimizer is about to use, and gives a follower's the leader's instead. From equal
  /// gradients the updates must be equal too, and Adam no longer magnifies their rounding.
  void exchange_gradients(const Tensors& parameters);
  void add_output(const std::string& name, const at::Tensor& value);
  void add_rate(double rate) { rates_.push_back(rate); }

  /// Ends the watch. The record lacks the state.
  LedStep close();
  [[nodiscard]] bool had_own_noise() const { return own_noise_; }

  bool updating = false;

 private:
  void call(const c10::OperatorHandle& op, torch::jit::Stack& stack);
  void watch_partial_sums(const Tensors& parameters);
  void stop();

  std::optional<LedStep> led_;
  ReplayedDraws draws_;
  Clipping clipping_;
  CutFinder finder_;
  std::shared_ptr<LoopCuts> cuts_;
  LedStep own_;
  std::map<std::string, int> updates_;  ///< for each parameter
  std::map<std::string, std::vector<at::Tensor>> outputs_;
  std::vector<double> rates_;
  std::optional<double> loss_;
  bool own_noise_ = false;
  std::mutex partial_sums_lock_;
  std::vector<std::pair<at::Tensor, unsigned>> hooks_;
  std::vector<std::shared_ptr<void>> interceptors_;  ///< the last one gets an operator first
};

}  // namespace lockstep
