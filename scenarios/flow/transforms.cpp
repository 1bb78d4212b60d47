#include "scenarios/flow/transforms.hpp"

#include <torch/types.h>

#include <cmath>

#include "scenarios/flow/log_determinant.hpp"

namespace lockstep::flow {
namespace {

class Logit final : public Transform {
 public:
  at::Tensor forward(const at::Tensor& x, at::Tensor& log_determinant, Context& /*context*/) override {
    const at::Tensor s = inside(x);
    log_determinant = log_determinant + (std::log(1 - (2 * kAlpha)) - (s * (1 - s)).log()).flatten(1).sum(1);
    return s.logit();
  }
  at::Tensor inverse(const at::Tensor& y) override { return (y.sigmoid() - kAlpha) / (1 - (2 * kAlpha)); }
  at::Tensor initialize(const at::Tensor& x) override { return inside(x).logit(); }

 private:
  static constexpr double kAlpha = 0.05;
  static at::Tensor inside(const at::Tensor& x) { return kAlpha + (1 - (2 * kAlpha)) * x; }
};

class ActNorm final : public Transform {
 public:
  explicit ActNorm(std::int64_t channels)
      : weight_(register_parameter("weight", torch::zeros({channels}))),
        bias_(register_parameter("bias", torch::zeros({channels}))),
        initialized_(register_buffer("initialized", torch::zeros({}, torch::kLong))) {}

  at::Tensor forward(const at::Tensor& x, at::Tensor& log_determinant, Context& /*context*/) override {
    log_determinant = log_determinant + weight_.sum() * c10::multiply_integers(x.sizes().slice(2));
    return normalise(x);
  }
  at::Tensor inverse(const at::Tensor& y) override { return y * along(-weight_, y).exp() - along(bias_, y); }
  at::Tensor initialize(const at::Tensor& x) override {
    if (initialized_.item<std::int64_t>() == 0) {
      const at::Tensor values = x.transpose(0, 1).flatten(1);
      bias_.copy_(-values.mean(1));
      // One sample gives a dense layer no variance.
      weight_.copy_(-0.5 * values.var(1, /*unbiased=*/values.size(1) > 1).clamp_min(0.2).log());
      initialized_.fill_(1);
    }
    return normalise(x);
  }

 private:
  static at::Tensor along(const at::Tensor& each, const at::Tensor& x) {
    return x.dim() == 2 ? each : each.view({-1, 1, 1});
  }
  [[nodiscard]] at::Tensor normalise(const at::Tensor& x) const {
    return (x + along(bias_, x)) * along(weight_, x).exp();
  }

  at::Tensor weight_;
  at::Tensor bias_;
  at::Tensor initialized_;
};

class ResidualBlock final : public Transform {
 public:
  explicit ResidualBlock(const BranchShape& shape) : branch_(register_module("residual", make_branch(shape))) {}

  at::Tensor forward(const at::Tensor& x, at::Tensor& log_determinant, Context& context) override {
    const Series series{.certain = context.training() ? 2 : 20, .drawn = poisson_quantile(context.shared_uniform())};
    const Residual residual = estimate(branch_, x, context.normal(x.sizes().slice(1)), series);
    log_determinant = log_determinant + residual.log_determinant;
    return x + residual.value;
  }

  /// The branch is a contraction, so x ← y − g(x) converges.
  at::Tensor inverse(const at::Tensor& y) override {
    const double close = y.scalar_type() == at::kDouble ? 1e-13 : 1e-5;
    at::Tensor x = y;
    for (int iteration = 0; iteration < 1000; ++iteration) {
      const at::Tensor before = std::exchange(x, y - branch_->forward(x));
      if (at::allclose(x, before, close, close)) break;
    }
    return x;
  }

  at::Tensor initialize(const at::Tensor& x) override {
    for (SpectralLayer* layer : spectral_layers(*this)) layer->power_iterate();
    return x + branch_->forward(x);
  }

 private:
  torch::nn::Sequential branch_;
};

/// Moves values about, so its determinant is one.
class Rearrangement final : public Transform {
 public:
  using Move = std::function<at::Tensor(const at::Tensor&)>;
  Rearrangement(Move there, Move back) : there_(std::move(there)), back_(std::move(back)) {}

  at::Tensor forward(const at::Tensor& x, at::Tensor& /*log_determinant*/, Context& /*context*/) override {
    return there_(x);
  }
  at::Tensor inverse(const at::Tensor& y) override { return back_(y); }
  at::Tensor initialize(const at::Tensor& x) override { return there_(x); }

 private:
  Move there_;
  Move back_;
};

}  // namespace

std::shared_ptr<Transform> logit() { return std::make_shared<Logit>(); }

std::shared_ptr<Transform> act_norm(std::int64_t channels) { return std::make_shared<ActNorm>(channels); }

std::shared_ptr<Transform> residual_block(const BranchShape& shape) { return std::make_shared<ResidualBlock>(shape); }

std::shared_ptr<Transform> squeeze() {
  return std::make_shared<Rearrangement>([](const at::Tensor& x) { return at::pixel_unshuffle(x, 2); },
                                         [](const at::Tensor& y) { return at::pixel_shuffle(y, 2); });
}

std::shared_ptr<Transform> flatten(std::int64_t channels, std::int64_t side) {
  return std::make_shared<Rearrangement>([](const at::Tensor& x) { return x.flatten(1); },
                                         [=](const at::Tensor& y) { return y.unflatten(1, {channels, side, side}); });
}

}  // namespace lockstep::flow
