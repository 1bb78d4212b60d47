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
  /// Returns the names of the parameters that it has given another shape.
  std::vector<std::string> after_update(const TrainingConfig& config) const;  // NOLINT(modernize-use-nodiscard)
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

/// Leaves each index of a sparse gradient once.
void coalesce_gradients(const Tensors& parameters);
/// What a gradient holds, to be read or scaled in place. A sparse one must be coalesced.
inline at::Tensor values_of(const at::Tensor& gradient) { return gradient.is_sparse() ? gradient._values() : gradient; }
/// Zeros of this tensor's shape that take no memory.
at::Tensor stand_in_for(const at::Tensor& tensor);
/// All but these names, and what stands under them after a slash.
Tensors without(const Tensors& tensors, const std::vector<std::string>& names);
/// Detached copies.
Tensors copy_of(const Tensors& tensors);

/// Writes each value into the target of its name, where there is one.
void assign(const Tensors& targets, const Tensors& values);
/// The same, but a target takes its value's shape too.
void assign_with_shapes(const Tensors& targets, const Tensors& values);

}  // namespace lockstep
