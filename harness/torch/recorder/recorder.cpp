#include <fstream>
#include <iostream>
#include <lockstep/recorder.hpp>

#include "harness/torch/recorder/loop_observer.hpp"
#include "harness/torch/train/errors.hpp"

namespace lockstep {
namespace {

/// A step ends after so many updates, even if some optimizer has made none.
constexpr std::size_t kMostUpdates = 32;

}  // namespace

at::Tensor detail::LoopObserver::step(torch::optim::Optimizer& optimizer, const Closure& closure) {
  if (!request_.beat.empty()) std::ofstream(request_.beat, std::ios::app) << '.';
  updated_.insert(trainees_.place_of(optimizer));
  at::Tensor loss = update(optimizer, closure);
  if (std::set(updated_.begin(), updated_.end()).size() < trainees_.optimizer_count() && updated_.size() < kMostUpdates)
    return loss;
  updated_.clear();
  if (end_step()) return loss;
  finish();
  request_.leave();
}

Recorder::Recorder(torch::nn::Module& model, torch::optim::Optimizer& optimizer)
    : Recorder(Modules{{"", model}}, Optimizers{optimizer}) {}

Recorder::Recorder(const Modules& modules, const Optimizers& optimizers) {
  std::optional<Request> request = Request::take();
  if (!request) return;
  if (const char* ranks = std::getenv("WORLD_SIZE");
      ranks != nullptr && std::atoi(ranks) > 1) {  // NOLINT(bugprone-unchecked-string-to-number-conversion)
    throw std::runtime_error(
        "a Recorder records one process, and WORLD_SIZE is above 1; judge a distributed training as a scenario");
  }
  const auto observe = request->timing.empty() ? record_loop : time_loop;
  observer_ = observe(*std::move(request), Trainees(modules, optimizers));
}

Recorder::~Recorder() {
  if (!observer_ || std::uncaught_exceptions() > 0) return;
  try {
    observer_->finish();
  } catch (const std::exception& error) {
    std::cerr << "lockstep: the recording could not be closed: " << message_of(error) << "\n";
  }
}

at::Tensor Recorder::step(torch::optim::Optimizer& optimizer, const torch::optim::Optimizer::LossClosure& closure) {
  return observer_ ? observer_->step(optimizer, closure) : optimizer.step(closure);
}

void Recorder::compare(const std::string& name, const at::Tensor& value) {
  if (observer_) observer_->compare(name, value);
}

}  // namespace lockstep
