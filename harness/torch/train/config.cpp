#include "harness/torch/train/config.hpp"

#include <algorithm>

#include "harness/torch/gpu/gpu.hpp"

namespace lockstep {

bool TrainingConfig::uses(const std::string& mode) const { return std::ranges::find(modes, mode) != modes.end(); }

std::optional<std::string> TrainingConfig::stops_short(std::int64_t steps) const {
  if (steps >= least_steps) return std::nullopt;
  return "These steps stop short of what the mode does. Use --steps " + std::to_string(least_steps) + " or more.";
}

double TrainingConfig::weight_of(const Batch& samples) const {
  return scenario.weight ? scenario.weight(samples) : static_cast<double>(samples["sample"].size(0));
}

at::Device TrainingConfig::device_of(std::int64_t replica) const {
  if (device.is_cpu()) return device;
  return {at::kCUDA, static_cast<c10::DeviceIndex>(replica % gpu::count())};
}

std::vector<at::Device> TrainingConfig::devices() const {
  std::vector<at::Device> all{device};
  for (std::int64_t replica = 1; !distributed && replica < std::min(replicas, gpu::count()) && device.is_cuda();
       ++replica) {
    all.push_back(device_of(replica));
  }
  return all;
}

}  // namespace lockstep
