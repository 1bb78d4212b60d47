#pragma once

// The unbiased estimator of log det(I + J), J = ∂g/∂x, from Residual Flows (Chen, Behrmann, Duvenaud and Jacobsen,
// 2019).

#include <torch/nn/modules/container/sequential.h>

#include <cstdint>

namespace lockstep::flow {

inline constexpr double kPoissonMean = 2;

/// Where the power series is cut: after `certain + drawn` terms, with `drawn` from the Poisson distribution.
struct Series {
  std::int64_t certain;
  std::int64_t drawn;
};

/// The Poisson number at this quantile.
std::int64_t poisson_quantile(double uniform);

struct Residual {
  at::Tensor value;            ///< g(x)
  at::Tensor log_determinant;  ///< one estimate a sample
};

/// With autograd on, the gradient of the estimate is taken at once, so that the series keeps no graph, and is only
/// scaled in the backward pass. That assumes that all samples weigh the same in the loss.
Residual estimate(torch::nn::Sequential& branch, const at::Tensor& x, const at::Tensor& probe, Series series);

}  // namespace lockstep::flow
