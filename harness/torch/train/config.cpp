#include "harness/torch/train/config.hpp"

#include <algorithm>

#include "harness/core/judge/margins.hpp"
#include "harness/torch/gpu/gpu.hpp"

namespace lockstep {

Setup TrainingConfig::setup() const {
  const auto* adam = std::get_if<Adam>(&scenario.recipe.optimizer);
  return {.formats = {.storage = storage,
                      .arithmetic = arithmetic,
                      .memory = adam != nullptr ? tolerance::memory_of(std::max(adam->beta1, adam->beta2)) : 1},
          .scales_loss = has(Feature::ScalesLoss),
          .planted_overflow = planted_overflow,
          .statistics_per_replica = contract.batch_norm_shards > 1,
          .least_steps = least_steps,
          .replicas = replicas,
          .has_float64 = has_float64};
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
