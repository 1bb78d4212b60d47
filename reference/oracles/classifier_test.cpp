#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>

#include "harness/torch/run/case.hpp"
#include "scenarios/resnet.hpp"
#include "scenarios/vgg.hpp"

namespace lockstep {
namespace {

std::int64_t count(const torch::nn::Module& module) {
  std::int64_t total = 0;
  for (const at::Tensor& parameter : module.parameters()) total += parameter.numel();
  return total;
}

TEST(ClassifierOracle, ParameterCountsAreTorchvisions) {
  EXPECT_EQ(count(Vgg16(kPublishedVgg, 1000, false)), 138'357'544);
  EXPECT_EQ(count(Vgg16(kPublishedVgg, 1000, true)), 138'365'992);
  EXPECT_EQ(count(ResNet50(64, 1000)), 25'557'032);
}

class Classifier : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    config = Case::make(std::string(GetParam()) + "/reference", {.batch = 8}).config;
    config.storage = Precision::Float64;
    trainer = registry().reference(config);
  }

  TrainingConfig config;
  std::unique_ptr<ReferenceTraining> trainer;
};

TEST_P(Classifier, GradientsMatchFiniteDifferences) {
  const Tensors start = copy_of(trainer->enter());
  const Tensors gradients = copy_of(trainer->step().under("grad/"));
  const at::Generator generator = at::detail::createCPUGenerator(0);
  const Tensors direction =
      gradients.map([&](const at::Tensor& gradient) { return at::randn(gradient.sizes(), generator, at::kDouble); });
  const auto loss_at = [&](double distance) {
    Tensors moved = start;
    for (const auto& [name, way] : direction) moved.set("param/" + name, start["param/" + name] + distance * way);
    trainer->load(moved, 0, {});
    return trainer->step()["loss"].item<double>();
  };

  double slope = 0;
  for (const auto& [name, way] : direction) slope += (gradients[name] * way).sum().item<double>();
  constexpr double kDistance = 1e-10;  // short enough to cross no ReLU's kink
  EXPECT_EQ(gradients.size(), start.under("param/").size());
  EXPECT_NEAR((loss_at(kDistance) - loss_at(-kDistance)) / (2 * kDistance), slope, 1e-4 * std::abs(slope));
}

TEST_P(Classifier, TheSecondStepIsSgdWithMomentumAndDecay) {
  const Tensors first = copy_of(trainer->step());
  const Tensors second = trainer->step();
  for (const auto& [name, before] : first.under("param/")) {
    const at::Tensor velocity =
        0.9 * first["optim/" + name + "/momentum_buffer"] + second["grad/" + name] + 5e-4 * before;
    EXPECT_TRUE(second["param/" + name].allclose(before - 0.05 * velocity, 1e-13, 1e-13)) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(ClassifierOracle, Classifier, testing::Values("vgg16", "vgg16-bn", "resnet50"));

}  // namespace
}  // namespace lockstep
