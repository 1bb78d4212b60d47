#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "harness/torch/train/config.hpp"

namespace lockstep {

/// Of a model with all its members.
inline constexpr std::int64_t kMostParameters = 1'000'000'000;
inline constexpr std::int64_t kMostTensors = 100'000;  ///< parameters and buffers

/// The scenario's modules, one for each member, and their tensors by name. Tied weights appear once.
struct Model {
  std::vector<std::shared_ptr<torch::nn::Module>> members;
  Tensors parameters;
  Tensors buffers;

  /// Seeded, in the training's format.
  static Model build(const TrainingConfig& config, at::Device device, std::int64_t seed);

  void initialize(const TrainingConfig& config, const Batch& first) const;
  void after_update(const TrainingConfig& config) const;
  void set_training(bool training) const;

  /// Parameters and buffers, as a user would save them.
  [[nodiscard]] Tensors saved() const;
};

/// Throws std::runtime_error if so many members like this one are past a limit.
void refuse_too_many(const TrainingConfig& config, const torch::nn::Module& member);

Tensors parameters_of(const torch::nn::Module& module);
Tensors buffers_of(const torch::nn::Module& module);

/// The gradients that exist.
Tensors gradients_of(const Tensors& parameters);

/// Detached copies.
Tensors copy_of(const Tensors& tensors);

/// Writes each value into the target of its name, where there is one.
void assign(const Tensors& targets, const Tensors& values);

}  // namespace lockstep
