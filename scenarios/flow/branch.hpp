#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/container/sequential.h>

#include <cstdint>
#include <vector>

namespace lockstep::flow {

/// The bound on each layer's spectral norm.
inline constexpr double kLipschitz = 0.98;

/// A convolution or a dense layer, whose weight is scaled down to a spectral norm of at most kLipschitz.
class SpectralLayer : public torch::nn::Module {
 public:
  /// A `kernel` of 0 makes a dense layer. `side` is that of the feature map.
  SpectralLayer(std::int64_t inputs, std::int64_t outputs, std::int64_t kernel, std::int64_t side);

  at::Tensor forward(const at::Tensor& x);
  /// Brings the leading singular vectors up to date.
  void power_iterate();

  /// The layer without its bias, as a linear map.
  [[nodiscard]] at::Tensor map(const at::Tensor& x) const;
  /// Of one input of that map.
  [[nodiscard]] at::IntArrayRef input_shape() const { return v_.sizes(); }

 private:
  [[nodiscard]] at::Tensor apply(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {}) const;
  [[nodiscard]] at::Tensor normalised_weight() const;

  std::int64_t kernel_;
  at::Tensor weight_;
  at::Tensor bias_;
  at::Tensor u_;
  at::Tensor v_;
};

struct BranchShape {
  std::int64_t channels;
  std::int64_t width;
  std::int64_t side;  ///< 0 for a dense branch
  bool leading_activation = true;
};

/// The contraction g of a residual block: three spectral layers, with LipSwish before each.
torch::nn::Sequential make_branch(const BranchShape& shape);

/// Every spectral layer below `module`.
std::vector<SpectralLayer*> spectral_layers(const torch::nn::Module& module);

}  // namespace lockstep::flow
