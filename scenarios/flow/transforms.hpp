#pragma once

#include <torch/nn/module.h>

#include <lockstep/noise.hpp>

#include "scenarios/flow/branch.hpp"

namespace lockstep::flow {

/// An invertible layer.
class Transform : public torch::nn::Module {
 public:
  /// Adds log |det ∂y/∂x| to `log_determinant`, which has one value a sample.
  virtual at::Tensor forward(const at::Tensor& x, at::Tensor& log_determinant, Context& context) = 0;
  virtual at::Tensor inverse(const at::Tensor& y) = 0;
  /// Sets what depends on the first batch, and passes that batch on.
  virtual at::Tensor initialize(const at::Tensor& x) = 0;
};

std::shared_ptr<Transform> logit();
/// A shift and a scale for each entry of the second dimension.
std::shared_ptr<Transform> act_norm(std::int64_t channels);
/// y = x + g(x).
std::shared_ptr<Transform> residual_block(const BranchShape& shape);
/// Halves the sides, and makes four times the channels.
std::shared_ptr<Transform> squeeze();
std::shared_ptr<Transform> flatten(std::int64_t channels, std::int64_t side);

}  // namespace lockstep::flow
