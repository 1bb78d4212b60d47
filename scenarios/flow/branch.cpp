#include "scenarios/flow/branch.hpp"

#include <torch/types.h>
#include <torch/utils.h>

#include <cmath>

namespace lockstep::flow {
namespace {

constexpr int kMostIterations = 200;
constexpr double kConverged = 1e-3;

/// Swish, divided by its largest slope.
class LipSwish : public torch::nn::Module {
 public:
  at::Tensor forward(const at::Tensor& x) { return x * (x * at::softplus(beta_)).sigmoid() / 1.1; }

 private:
  at::Tensor beta_ = register_parameter("beta", torch::full({1}, 0.5));
};

at::Tensor unit(const at::Tensor& x) { return x / x.norm(); }

bool converged(const at::Tensor& now, const at::Tensor& before) {
  return ((now - before).square().mean().sqrt() < kConverged * (1 + now.max())).item<bool>();
}

}  // namespace

SpectralLayer::SpectralLayer(std::int64_t inputs, std::int64_t outputs, std::int64_t kernel, std::int64_t side)
    : kernel_(kernel) {
  const auto shape = [kernel](std::int64_t first, std::int64_t second, std::int64_t extent) {
    return kernel == 0 ? std::vector{first, second} : std::vector{first, second, extent, extent};
  };
  const double bound = 1 / std::sqrt(static_cast<double>(inputs * std::max<std::int64_t>(kernel * kernel, 1)));
  weight_ = register_parameter("weight", torch::empty(shape(outputs, inputs, kernel)).uniform_(-bound, bound));
  bias_ = register_parameter("bias", torch::empty({outputs}).uniform_(-bound, bound));
  // A 1×1 convolution has the spectral norm of its matrix, so one pixel is enough for it.
  const std::int64_t extent = kernel > 1 ? side : 1;
  u_ = register_buffer("u", torch::randn(shape(1, outputs, extent)));
  v_ = register_buffer("v", torch::randn(shape(1, inputs, extent)));
}

at::Tensor SpectralLayer::apply(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) const {
  return kernel_ == 0 ? at::linear(x, weight, bias) : at::conv2d(x, weight, bias, 1, kernel_ / 2);
}

at::Tensor SpectralLayer::normalised_weight() const {
  const at::Tensor sigma = (u_ * apply(v_, weight_)).sum();
  return weight_ / (sigma / kLipschitz).clamp_min(1);
}

at::Tensor SpectralLayer::forward(const at::Tensor& x) { return apply(x, normalised_weight(), bias_); }

at::Tensor SpectralLayer::map(const at::Tensor& x) const { return apply(x, normalised_weight()); }

void SpectralLayer::power_iterate() {
  const torch::NoGradGuard no_grad;
  for (int iteration = 0; iteration < kMostIterations; ++iteration) {
    const at::Tensor u = unit(apply(v_, weight_));
    const at::Tensor v = unit(kernel_ == 0 ? u.mm(weight_) : at::conv_transpose2d(u, weight_, {}, 1, kernel_ / 2));
    const bool done = converged(u, u_) && converged(v, v_);
    u_.copy_(u);
    v_.copy_(v);
    if (done) return;
  }
}

torch::nn::Sequential make_branch(const BranchShape& shape) {
  torch::nn::Sequential branch;
  const auto add = [&](std::int64_t inputs, std::int64_t outputs, std::int64_t kernel) {
    if (shape.leading_activation || !branch->is_empty()) branch->push_back(std::make_shared<LipSwish>());
    branch->push_back(std::make_shared<SpectralLayer>(inputs, outputs, shape.side == 0 ? 0 : kernel, shape.side));
  };
  add(shape.channels, shape.width, 3);
  add(shape.width, shape.width, 1);
  add(shape.width, shape.channels, 3);
  return branch;
}

std::vector<SpectralLayer*> spectral_layers(const torch::nn::Module& module) {
  std::vector<SpectralLayer*> layers;
  for (const auto& child : module.modules(/*include_self=*/false)) {
    if (auto* layer = dynamic_cast<SpectralLayer*>(child.get())) layers.push_back(layer);
  }
  return layers;
}

}  // namespace lockstep::flow
