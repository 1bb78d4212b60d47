#include "harness/torch/train/stopwatch.hpp"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/cuda.h>

#include <chrono>

namespace lockstep {

double seconds_of(const TrainingConfig& config, const std::function<void()>& work) {
  if (config.device.is_cpu()) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  // A step ends with the update on the training's own GPU, which waits for the gradients of any others.
  for (const at::Device device : config.devices()) torch::cuda::synchronize(device.index());
  const c10::Stream stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(config.device);
  constexpr c10::EventFlag kTiming{1};  // BACKEND_DEFAULT, which later releases call TIMING
  c10::Event start(at::kCUDA, kTiming);
  c10::Event end(at::kCUDA, kTiming);
  start.record(stream);
  work();
  end.record(stream);
  end.synchronize();
  return start.elapsedTime(end) / 1000;
}

}  // namespace lockstep
