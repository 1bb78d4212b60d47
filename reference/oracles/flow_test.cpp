#include "scenarios/flow/flow.hpp"

#include <gtest/gtest.h>
#include <torch/torch.h>

#include <cmath>

#include "harness/torch/run/case.hpp"
#include "scenarios/flow/log_determinant.hpp"

namespace lockstep::flow {
namespace {

/// ∂y/∂x for one sample, row by row, and itself differentiable.
at::Tensor jacobian(const at::Tensor& y, const at::Tensor& x) {
  std::vector<at::Tensor> rows;
  for (const at::Tensor& element : y.flatten().unbind()) {
    rows.push_back(torch::autograd::grad({element}, {x}, {}, true, true)[0].flatten());
  }
  return at::stack(rows);
}

double spectral_norm(const at::Tensor& matrix) { return at::linalg_svdvals(matrix.detach()).max().item<double>(); }

/// A branch on 2×2×2 inputs. A strong one has aligned weights and sits where its activations are steepest.
torch::nn::Sequential small_branch(bool strong) {
  torch::manual_seed(0);
  torch::nn::Sequential branch = make_branch({.channels = 2, .width = 4, .side = 2});
  branch->to(at::kDouble);
  for (const auto& item : branch->named_parameters()) {
    const at::Tensor value = item.value().detach();
    if (strong && item.key().ends_with("weight")) value.mul_(0.2).add_(0.5);
    if (strong && item.key().ends_with("bias")) value.fill_(1);
  }
  for (SpectralLayer* layer : spectral_layers(*branch)) layer->power_iterate();
  return branch;
}

class Estimator : public testing::TestWithParam<bool> {};

TEST_P(Estimator, SummedOverProbesAndLengthsItIsTheExactLogDeterminant) {
  const bool strong = GetParam();
  torch::nn::Sequential branch = small_branch(strong);
  const at::Tensor x = (at::randn({1, 2, 2, 2}, at::kDouble) * 0.3 + 2).requires_grad_();
  std::vector<at::Tensor> leaves = branch->parameters();
  leaves.push_back(x);

  const at::Tensor g = branch->forward(x);
  const at::Tensor dense = jacobian(g, x);
  EXPECT_EQ(spectral_norm(dense) > 0.85, strong) << spectral_norm(dense);
  const at::Tensor exact = std::get<1>(at::linalg_slogdet(at::eye(8, at::kDouble) + dense));
  const auto expected = torch::autograd::grad({exact + g.square().sum()}, leaves);

  // The basis vectors stand for Gaussian probes. The Poisson weights stop at N = 150, where 0.9 to the N is 1e-7.
  const at::Tensor basis = at::eye(8, at::kDouble).view({8, 2, 2, 2});
  at::Tensor estimated = at::zeros({}, at::kDouble);
  at::Tensor through_g = at::zeros({}, at::kDouble);
  double probability = std::exp(-2.0);
  for (std::int64_t n = 0; n <= (strong ? 150 : 30); probability *= 2.0 / static_cast<double>(++n)) {
    const Residual residual = estimate(branch, x.expand({8, 2, 2, 2}), basis, {.certain = 2, .drawn = n});
    estimated = estimated + probability * residual.log_determinant.sum();
    through_g = through_g + probability * residual.value.square().sum() / 8;
  }
  const double close = strong ? 1e-6 : 1e-12;
  EXPECT_NEAR(estimated.item<double>(), exact.item<double>(), close);
  const auto gradients = torch::autograd::grad({estimated + through_g}, leaves);
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    EXPECT_LT((gradients[i] - expected[i]).abs().max().item<double>(), close) << i;
  }
}

INSTANTIATE_TEST_SUITE_P(FlowOracle, Estimator, testing::Bool());

TEST(FlowOracle, SeriesLengthsArePoisson) {
  std::array<int, 3> counts{};
  for (int i = 0; i < 10'000; ++i) {
    if (const std::int64_t n = poisson_quantile((i + 0.5) / 10'000); n < 3) ++counts.at(n);
  }
  EXPECT_EQ(counts, (std::array{1353, 2707, 2707}));
}

TEST(FlowOracle, EachUnrolledLayerHasTheBoundAsItsSpectralNorm) {
  torch::manual_seed(0);
  for (const std::int64_t kernel : {0, 1, 3}) {
    SpectralLayer layer(3, 5, kernel, 4);
    layer.to(at::kDouble);
    layer.parameters().front().detach().mul_(10);
    for (int update = 0; update < 20; ++update) layer.power_iterate();
    const at::Tensor x = at::zeros(layer.input_shape(), at::kDouble).requires_grad_();
    EXPECT_NEAR(spectral_norm(jacobian(layer.map(x), x)), kLipschitz, 0.005) << kernel;
  }
}

class TinyFlow : public testing::Test {
 protected:
  void SetUp() override {
    torch::manual_seed(0);
    model = std::make_shared<ResidualFlow>(
        Architecture{.side = 4, .blocks_per_scale = 1, .width = 4, .dense_blocks = 1, .dense_width = 4});
    model->to(at::kDouble);
    images = at::rand({16, 3, 4, 4}, at::kDouble);
    const at::NoGradGuard no_grad;
    model->initialize(images);
  }

  Loss evaluate(const at::Tensor& x, std::int64_t stream = 0) {
    const at::NoGradGuard no_grad;
    Context context({at::scalar_tensor(stream, at::kLong), at::arange(x.size(0)), at::kDouble}, false);
    return model->forward(x, context);
  }

  std::shared_ptr<ResidualFlow> model;
  at::Tensor images;
};

TEST_F(TinyFlow, TheInverseUndoesIt) {
  const at::NoGradGuard no_grad;
  EXPECT_TRUE(model->inverse(evaluate(images).outputs["z"]).allclose(images, 0, 1e-10));
}

TEST_F(TinyFlow, BitsPerDimensionFollowFromTheWholeJacobian) {
  const at::Tensor x = images.slice(0, 0, 1);
  const at::Tensor steps = at::eye(48, at::kDouble).view({48, 3, 4, 4}) * 1e-6;
  const at::Tensor whole = (evaluate(x + steps).outputs["z"] - evaluate(x - steps).outputs["z"]) / 2e-6;
  const double log_density = (-0.5 * (evaluate(x).outputs["z"].square() + std::log(2 * M_PI))).sum().item<double>() +
                             std::get<1>(at::linalg_slogdet(whole)).item<double>();
  const at::Tensor estimates = evaluate(x.expand({4000, 3, 4, 4})).per_sample;
  const double error = estimates.std().item<double>() / std::sqrt(4000);
  EXPECT_LT(error, 1e-3);
  EXPECT_NEAR(estimates.mean().item<double>(), 8 - (log_density / 48 / std::log(2)), 4 * error);
}

TEST(FlowOracle, ThePublishedModelHasItsParameterCount) {
  std::int64_t total = 0;
  for (const at::Tensor& parameter : ResidualFlow(kPublished).parameters()) total += parameter.numel();
  EXPECT_EQ(total, 25'174'129);
}

TEST(FlowOracle, AStepClipsWarmsUpAndAverages) {
  TrainingConfig config = Case::make("flow/reference").config;
  config.storage = Precision::Float64;
  const auto trainer = registry().reference(config);
  const Tensors first = copy_of(trainer->step());
  const Tensors second = trainer->step();
  EXPECT_DOUBLE_EQ(second["lr"].item<double>(), 2e-4);
  double squares = 0;
  for (const auto& [name, parameter] : second.under("param/")) {
    squares += second["grad/" + name].square().sum().item<double>();
    EXPECT_TRUE(first["ema/" + name].equal(first["param/" + name]));
    EXPECT_TRUE(second["ema/" + name].allclose(0.999 * first["param/" + name] + 0.001 * parameter, 0, 1e-15));
  }
  EXPECT_NEAR(std::sqrt(squares), 0.05, 1e-6);
}

}  // namespace
}  // namespace lockstep::flow
