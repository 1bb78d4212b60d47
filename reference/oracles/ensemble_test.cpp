#include <gtest/gtest.h>

#include "harness/torch/run/case.hpp"

namespace lockstep {
namespace {

TEST(EnsembleOracle, GradientsAndAdamsFirstStepHaveTheirClosedForms) {
  TrainingConfig config = Case::make("ensemble/reference").config;
  config.storage = Precision::Float64;
  const auto trainer = registry().reference(config);
  const Tensors before = copy_of(trainer->enter());
  const Tensors step = trainer->step();

  const at::Tensor& x = step["input/x"];
  double loss = 0;
  for (std::int64_t member = 0; member < config.members; ++member) {
    const std::string layer = fmt::format("{}.fc.", member);
    const at::Tensor z = (x * before["param/" + layer + "weight"]).sum(1) + before["param/" + layer + "bias"];
    const at::Tensor y = 1 / (1 + (-z).exp());
    const at::Tensor slope = (y * (1 - y)).unsqueeze(1);
    loss += y.mean().item<double>();
    for (const auto& [name, gradient] :
         Tensors{{layer + "weight", (slope * x).mean(0)}, {layer + "bias", slope.mean(0)}}) {
      EXPECT_TRUE(step["grad/" + name].allclose(gradient, 0, 1e-15)) << name;
      const at::Tensor moved = before["param/" + name] - 0.05 * gradient / (gradient.abs() + 1e-8);
      EXPECT_TRUE(step["param/" + name].allclose(moved, 0, 1e-14)) << name;
    }
  }
  EXPECT_NEAR(step["loss"].item<double>(), loss, 1e-14);
}

}  // namespace
}  // namespace lockstep
