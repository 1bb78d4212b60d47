#include "scenarios/transformer.hpp"

#include <gtest/gtest.h>

#include "harness/torch/run/case.hpp"

namespace lockstep {
namespace {

TEST(TransformerOracle, RotationIsMultiplicationByAComplexPhase) {
  const at::Tensor x = at::tensor({1.0, 0.0, 0.0, 1.0}, at::kDouble).view({1, 1, 1, 4});  // the pairs 1 and i
  const at::Tensor expected =
      at::tensor({std::cos(300.0), -std::sin(3.0), std::sin(300.0), std::cos(3.0)}, at::kDouble);
  EXPECT_TRUE(rotate(x, at::full({1, 1}, 300, at::kLong)).flatten().allclose(expected, 0, 1e-13));
}

TEST(TransformerOracle, LogitsDependOnEarlierTokensAndRelativePositionsOnly) {
  torch::manual_seed(0);
  Transformer model({.vocabulary = 8, .length = 6, .width = 8, .heads = 2, .layers = 2});
  model.to(at::kDouble);
  Context context({at::zeros({}, at::kLong), at::arange(1), at::kDouble}, false);
  const at::Tensor places = at::arange(6).unsqueeze(0);
  const at::Tensor logits = model.forward(places, places, context);
  EXPECT_TRUE(model.forward(places, places + 500, context).allclose(logits, 0, 1e-11));
  EXPECT_FALSE(model.forward(places, places * 2, context).allclose(logits, 0, 1e-4));

  const at::Tensor changed = (model.forward(places.masked_fill(places == 3, 7), places, context) != logits).any(2);
  EXPECT_TRUE(changed.equal(places >= 3));
}

TEST(TransformerOracle, TheLossIsAMeanOverTokensAndAdamWSparesTheNorms) {
  TrainingConfig config = Case::make("transformer/reference").config;
  config.storage = Precision::Float64;
  const auto trainer = registry().reference(config);
  const Tensors before = copy_of(trainer->enter());
  const Tensors step = trainer->step();

  const at::Tensor real = step["input/targets"] >= 0;
  const at::Tensor chosen =
      step["output/logits"].log_softmax(2).gather(2, step["input/targets"].clamp_min(0).unsqueeze(2));
  EXPECT_FALSE(real.all().item<bool>());
  EXPECT_NEAR(step["loss"].item<double>(), -chosen.squeeze(2).masked_select(real).mean().item<double>(), 1e-13);

  for (const auto& [name, decay] : {std::pair<std::string, double>{"embedding.weight", 0.1}, {"norm.weight", 0}}) {
    const at::Tensor& gradient = step["grad/" + name];
    const at::Tensor moved = before["param/" + name] * (1 - (1e-3 * decay)) - 1e-3 * gradient / (gradient.abs() + 1e-8);
    EXPECT_TRUE(step["param/" + name].allclose(moved, 0, 1e-14)) << name;
  }
}

}  // namespace
}  // namespace lockstep
