#include "harness/train/job.hpp"

#include <torch/cuda.h>

#include <algorithm>

namespace lockstep {

bool Job::uses(const std::string& mode) const { return std::ranges::find(modes, mode) != modes.end(); }

at::Device Job::device_of(std::int64_t replica) const {
  if (device.is_cpu()) return device;
  return {at::kCUDA, static_cast<c10::DeviceIndex>(replica % torch::cuda::device_count())};
}

bool Job::replicas_have_own_devices() const {
  return replicas <= (device.is_cuda() ? static_cast<std::int64_t>(torch::cuda::device_count()) : 1);
}

}  // namespace lockstep
