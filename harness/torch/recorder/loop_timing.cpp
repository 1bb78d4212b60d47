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
  }

  void finish() override {
    if (!ends_.empty())
      replace_file(request().timing, {nlohmann::json{{"ends", ends_}, {"peak_bytes", peak_bytes()}}.dump()});
  }

 private:
  bool end_step() override {
    if (device_.is_cuda()) torch::cuda::synchronize(device_.index());
    ends_.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count());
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
};

}  // namespace

std::unique_ptr<detail::LoopObserver> time_loop(Request request, Trainees trainees) {
  return std::make_unique<LoopTiming>(std::move(request), std::move(trainees));
}

}  // namespace lockstep
