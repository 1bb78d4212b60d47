#include <gtest/gtest.h>

#include <filesystem>

#include "harness/torch/run/case.hpp"
#include "tests/paths.hpp"

namespace lockstep {
namespace {

std::unique_ptr<Training> reference_of(const std::string& scenario, const RunSpec& options = {}) {
  return registry().reference(Case::make(scenario + "/reference", options).config);
}

/// The share of each step's batch that the model gets right before it has trained on it.
double accuracy_over(Training& trainer, int steps) {
  double sum = 0;
  for (int step = 0; step < steps; ++step) {
    const Tensors record = trainer.step();
    sum += (record["output/logits"].argmax(1) == record["input/label"]).to(at::kDouble).mean().item<double>();
  }
  return sum / steps;
}

TEST(Learning, EachMemberOfTheEnsembleGetsUnderATenth) {
  const auto trainer = reference_of("ensemble");
  EXPECT_GT(trainer->evaluate()["eval/sample_loss"].mean(0).min().item<double>(), 0.25);
  trainer->train(100);
  const at::Tensor losses = trainer->evaluate()["eval/sample_loss"].mean(0);
  EXPECT_EQ(losses.numel(), 8);
  EXPECT_LT(losses.max().item<double>(), 0.1);
}

TEST(Learning, TheFlowsBitsPerDimensionFall) {
  const auto trainer = reference_of("flow");
  const auto mean_loss = [&] {
    double sum = 0;
    for (int step = 0; step < 5; ++step) sum += trainer->step()["loss"].item<double>();
    return sum / 5;
  };
  const double first = mean_loss();
  trainer->train(100);
  EXPECT_LT(mean_loss(), first - 0.1);
}

TEST(Learning, TheTransformerLearnsToCount) {
  const auto trainer = reference_of("transformer");
  EXPECT_GT(trainer->step()["loss"].item<double>(), 3);
  trainer->train(200);
  EXPECT_LT(trainer->step()["loss"].item<double>(), 1);  // guessing among the three strides gives 1.1
}

TEST(Learning, TheSyntheticImagesCanBeLearned) {
  const auto trainer = reference_of("vgg16-bn");
  trainer->train(200);
  EXPECT_GT(accuracy_over(*trainer, 10), 0.3);
}

TEST(Learning, ResNet50BeatsChanceOnRealImages) {
  if (!std::filesystem::exists(kFashionMnist)) GTEST_SKIP() << "install dataset-fashion-mnist";
  const auto trainer = reference_of("resnet50", {.batch = 64, .data = kFashionMnist});
  trainer->train(200);
  EXPECT_GT(accuracy_over(*trainer, 10), 0.25);  // chance is 0.1, give or take 0.012
}

}  // namespace
}  // namespace lockstep
