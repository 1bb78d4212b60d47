#include "harness/train/stopwatch.hpp"

#include <torch/cuda.h>

#include <chrono>

namespace lockstep {

double seconds_of(const Job& job, const std::function<void()>& work) {
  const auto when_idle = [&] {
    for (std::int64_t replica = 0; job.device.is_cuda() && replica < job.replicas; ++replica) {
      torch::cuda::synchronize(job.device_of(replica).index());
    }
    return std::chrono::steady_clock::now();
  };
  const auto start = when_idle();
  work();
  return std::chrono::duration<double>(when_idle() - start).count();
}

}  // namespace lockstep
