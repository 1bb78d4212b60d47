#pragma once

#include "harness/torch/recorder/request.hpp"
#include "harness/torch/recorder/trainees.hpp"

namespace lockstep {

/// What stands behind a Recorder while `diff` runs its loop.
class detail::LoopObserver {
 public:
  using Closure = torch::optim::Optimizer::LossClosure;

  LoopObserver(Request request, Trainees trainees) : request_(std::move(request)), trainees_(std::move(trainees)) {}
  LoopObserver(const LoopObserver&) = delete;
  LoopObserver& operator=(const LoopObserver&) = delete;
  virtual ~LoopObserver() = default;

  /// Makes the update, ends the step if that is due, and leaves the loop after the last.
  at::Tensor step(torch::optim::Optimizer& optimizer, const Closure& closure);
  virtual void compare(const std::string& /*name*/, const at::Tensor& /*value*/) {}
  /// The loop has ended, or is about to be left.
  virtual void finish() = 0;

 protected:
  virtual at::Tensor update(torch::optim::Optimizer& optimizer, const Closure& closure) {
    return optimizer.step(closure);
  }
  /// False if no further step is wanted.
  virtual bool end_step() = 0;

  [[nodiscard]] const Request& request() const { return request_; }
  [[nodiscard]] const Trainees& trainees() const { return trainees_; }

 private:
  Request request_;
  Trainees trainees_;
  std::multiset<std::size_t> updated_;  ///< the optimizers, in this step
};

std::unique_ptr<detail::LoopObserver> record_loop(Request request, Trainees trainees);
std::unique_ptr<detail::LoopObserver> time_loop(Request request, Trainees trainees);

}  // namespace lockstep
