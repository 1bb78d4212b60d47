#include <ATen/autocast_mode.h>

#include <lockstep/gtest.hpp>
#include <lockstep/lockstep.hpp>

namespace lockstep {
namespace {

struct Layered : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x, double dropout, double slope) {
    return last(at::silu(slope * middle(at::dropout(norm(first(x)).tanh(), dropout, is_training()))));
  }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(8, 32));
  torch::nn::LayerNorm norm = register_module("norm", torch::nn::LayerNorm(std::vector<std::int64_t>{32}));
  torch::nn::Linear middle = register_module("middle", torch::nn::Linear(32, 32));
  torch::nn::Linear last = register_module("last", torch::nn::Linear(32, 8));
};

/// A loop, with all the ways in which the tests vary it.
struct Variant {
  int micro_batches = 1;
  bool divides_loss = true;
  bool zeroes_gradients = true;
  double dropout = 0.2;
  double slope = 1;
  double rate = 1e-2;
  double loss_scale = 1;
  double clip = 1e6;
  at::ScalarType weights = at::kFloat;
  bool autocast = false;
  bool lbfgs = false;
  int seed = 0;
  int steps = 20;

  void operator()() const {
    torch::manual_seed(seed);
    Layered model;
    model.to(weights);
    std::unique_ptr<torch::optim::Optimizer> optimizer =
        std::make_unique<torch::optim::AdamW>(model.parameters(), rate);
    if (lbfgs)
      optimizer =
          std::make_unique<torch::optim::LBFGS>(model.parameters(), torch::optim::LBFGSOptions(0.5).max_iter(3));
    Recorder recorder(model, *optimizer);
    for (int step = 0; step < steps; ++step) {
      const at::Tensor batch = torch::randn({32, 8});
      const auto closure = [&] {
        if (zeroes_gradients) optimizer->zero_grad();
        at::Tensor total = at::zeros({});
        for (const at::Tensor& x : batch.chunk(micro_batches)) total = total + differentiate(model, x);
        for (const at::Tensor& parameter : model.parameters()) parameter.grad().div_(loss_scale);
        torch::nn::utils::clip_grad_norm_(model.parameters(), clip);
        return total;
      };
      if (!lbfgs) closure();
      recorder.step(*optimizer, lbfgs ? torch::optim::Optimizer::LossClosure(closure) : nullptr);
    }
  }

  at::Tensor differentiate(Layered& model, const at::Tensor& x) const {
    at::autocast::set_autocast_enabled(at::kCPU, autocast);
    const at::Tensor y = model.forward(x.to(weights), dropout, slope);
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
    const at::Tensor loss = at::mse_loss(y.to(at::kFloat), x.sin()) / (divides_loss ? micro_batches : 1);
    (loss * loss_scale).backward();
    return loss.detach();
  }
};

Outcome judged(const Variant& candidate, const Variant& reference = {}) {
  return diff(reference, candidate, {"--no-speed"});
}

TEST(Recorder, OnlyStepsWhenNobodyRecords) {
  torch::nn::Linear model(2, 1);
  torch::optim::SGD optimizer(model->parameters(), 0.5);
  Recorder recorder(*model, optimizer);
  const double before = model->bias.item<double>();
  model(at::ones({2})).sum().backward();
  recorder.step(optimizer);
  EXPECT_NEAR(model->bias.item<double>(), before - 0.5, 1e-6);
  EXPECT_FALSE(c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::TESTING_ONLY_GenericWrapper));
}

TEST(Recorder, JoinsMicroBatchesAndTheirDropoutEitherWayRound) {
  for (const Outcome& outcome : {judged({.micro_batches = 4}), judged({}, {.micro_batches = 2})}) {
    EXPECT_THAT(outcome, Passes());
    EXPECT_LT(outcome.working_resolution, 1e-3) << outcome.message;
    EXPECT_LT(outcome.resolution, 1e-9) << outcome.message;
  }
  EXPECT_FALSE(c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::TESTING_ONLY_GenericWrapper));
}

TEST(Recorder, JudgesSixteenBitsLayerByLayer) {
  for (const Variant& variant :
       {Variant{.autocast = true}, {.weights = at::kBFloat16}, {.micro_batches = 2, .autocast = true}}) {
    const Outcome outcome = judged(variant);
    EXPECT_THAT(outcome, Passes());
    EXPECT_LT(outcome.working_resolution, 0.05) << outcome.message;
  }
  const Outcome wrong = judged({.slope = 1.05, .autocast = true});
  EXPECT_THAT(wrong, Diverges("forward-differs"));
  EXPECT_EQ(wrong.layer, "last") << wrong.message;
}

TEST(Recorder, LetsALossScalePass) { EXPECT_THAT(judged({.loss_scale = 64}), Passes()); }

TEST(Recorder, NamesTheUsualMistakes) {
  EXPECT_THAT(judged({.micro_batches = 2, .divides_loss = false}), Diverges("gradient-scale"));
  EXPECT_THAT(judged({.micro_batches = 2, .divides_loss = false, .clip = 1e-3}, {.clip = 1e-3}),
              Diverges("gradient-scale"));
  EXPECT_THAT(judged({.dropout = 0.3}), Diverges("random-stream"));
  EXPECT_THAT(judged({.dropout = 0}), Diverges("random-stream"));
  EXPECT_THAT(judged({.rate = 2e-2}), Diverges("learning-rate"));
  EXPECT_THAT(judged({.seed = 1}), Diverges("initial-state-differs"));
  const Outcome stale = judged({.zeroes_gradients = false});
  EXPECT_THAT(stale, Diverges("gradient-differs"));
  EXPECT_EQ(stale.step, 1);
}

TEST(Recorder, FollowsAnOptimizerThatEvaluatesTheLossAgain) {
  const Variant plain{.dropout = 0, .lbfgs = true};
  EXPECT_THAT(judged({.micro_batches = 2, .dropout = 0, .lbfgs = true}, plain), Passes());
  EXPECT_THAT(judged({.dropout = 0, .slope = 1.01, .lbfgs = true}, plain), Diverges("forward-differs"));
}

TEST(Recorder, ALoopThatStopsEarlyIsNoPass) { EXPECT_EQ(judged({.steps = 2}).verdict, "inconclusive"); }

TEST(Recorder, NamesAMistakeInItsUse) {
  const auto other_optimizer = [] {
    torch::nn::Linear model(2, 1);
    torch::optim::SGD given(model->parameters(), 0.1);
    torch::optim::SGD other(model->parameters(), 0.1);
    Recorder(*model, given).step(other);
  };
  EXPECT_THAT(diff(other_optimizer, other_optimizer).message, testing::HasSubstr("Recorder::step got an optimizer"));
  EXPECT_THAT(diff([] {}, [] {}).message, testing::HasSubstr("lockstep::Recorder::step"));
}

}  // namespace
}  // namespace lockstep
