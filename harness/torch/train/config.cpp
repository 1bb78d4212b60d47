#include "harness/torch/train/config.hpp"

#include <algorithm>

#include "harness/core/judge/margins.hpp"
#include "harness/torch/gpu/gpu.hpp"

namespace lockstep {

Setup TrainingConfig::setup() const {
  const auto memory_of = [](const std::variant<Sgd, Adam>& optimizer) {
    const auto* adam = std::get_if<Adam>(&optimizer);
    return adam != nullptr ? tolerance::memory_of(std::max(adam->beta1, adam->beta2)) : 1;
  };
  double memory = memory_of(scenario.recipe.optimizer);
  for (const Turn& turn : scenario.recipe.turns) memory = std::max(memory, memory_of(turn.optimizer));
  return {.formats = {.storage = storage, .arithmetic = arithmetic, .memory = memory},
          .scales_loss = has(Feature::ScalesLoss),
          .planted_overflow = planted_overflow,
          .statistics_per_replica = contract.batch_norm_shards > 1,
          .least_steps = least_steps,
          .replicas = replicas,
          .has_float64 = has_float64};
}

std::int64_t TrainingConfig::shards() const {
  std::int64_t count = replicas;
  for (const auto& [axis, ranks] : mesh) count /= axis == Axis::Tensor || axis == Axis::Stage ? ranks : 1;
  return count;
}

std::int64_t TrainingConfig::round() const {
  std::int64_t steps = 0;
  for (const Turn& turn : scenario.recipe.turns) steps += turn.steps;
  return std::max<std::int64_t>(steps, 1);
}

std::size_t TrainingConfig::turn_of(std::int64_t step) const {
  const std::vector<Turn>& turns = scenario.recipe.turns;
  std::size_t turn = 0;
  for (step %= round(); turn < turns.size() && step >= turns[turn].steps; ++turn) step -= turns[turn].steps;
  return turn;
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
