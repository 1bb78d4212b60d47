// Times the steps of a user's loop, and watches nothing else.

#include <torch/cuda.h>

#include <chrono>
#include <fstream>
#include <nlohmann/json.hpp>

#include "harness/core/system/files.hpp"
#include "harness/torch/gpu/gpu.hpp"
#include "harness/torch/recorder/loop_observer.hpp"

namespace lockstep {
namespace {

class LoopTiming final : public detail::LoopObserver {
 public:
  LoopTiming(Request request, Trainees trainees) : LoopObserver(std::move(request), std::move(trainees)) {
    // Earlier runs in this process have left their peaks.
    std::ofstream("/proc/self/clear_refs") << "5";
    if (device_.is_cuda()) gpu::runtime().reset_peak(device_);
    finish();  // which tells `diff` that training has begun
  }

  void finish() override {
    nlohmann::json timing{{"ends", ends_}, {"peak_bytes", peak_bytes()}};
    if (non_finite_) timing["non_finite"] = *non_finite_;
    replace_file(request().timing, {timing.dump()});
  }

 private:
  bool end_step() override {
    if (device_.is_cuda()) torch::cuda::synchronize(device_.index());
    const auto now = std::chrono::steady_clock::now();
    const auto is_broken = [](const auto& item) { return !item.second.isfinite().all().template item<bool>(); };
    if (!non_finite_ && std::ranges::any_of(trainees().model().parameters, is_broken)) non_finite_ = std::ssize(ends_);
    ends_.push_back(std::chrono::duration<double>((now - paused_).time_since_epoch()).count());
    paused_ += std::chrono::steady_clock::now() - now;
    return std::ssize(ends_) < request().steps;
  }

  /// Of tensors on the GPU, or else of the whole process.
  [[nodiscard]] std::int64_t peak_bytes() const {
    if (device_.is_cuda()) return gpu::runtime().peak(device_);
    std::ifstream status("/proc/self/status");
    std::int64_t kilobytes = 0;
    for (std::string word; status >> word;) {
      if (word == "VmHWM:") status >> kilobytes;
    }
    return 1024 * kilobytes;
  }

  at::Device device_ = trainees().device();
  std::vector<double> ends_;
  std::chrono::steady_clock::duration paused_{};
  std::optional<std::int64_t> non_finite_;
};

}  // namespace

std::unique_ptr<detail::LoopObserver> time_loop(Request request, Trainees trainees) {
  return std::make_unique<LoopTiming>(std::move(request), std::move(trainees));
}

}  // namespace lockstep
