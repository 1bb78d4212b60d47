#include <lockstep/gtest.hpp>
#include <lockstep/lockstep.hpp>

TEST(Regression, SurvivesDdpUnderAutocast) {
  EXPECT_THAT(lockstep::check("regression/ddp+amp-bf16", {"--steps", "3"}), lockstep::Passes());
}

TEST(Regression, SummedGradientsWouldBeCaught) {
  EXPECT_THAT(lockstep::check("regression/data-parallel", {"--fault", "gradients-summed"}),
              lockstep::Diverges("gradient-scale"));
}

namespace {

void train(int micro_batches) {
  torch::manual_seed(0);
  torch::nn::Linear model(8, 8);
  torch::optim::Adam optimizer(model->parameters());
  lockstep::Recorder recorder(*model, optimizer);
  for (int step = 0; step < 100; ++step) {
    optimizer.zero_grad();
    for (const torch::Tensor& x : torch::randn({32, 8}).chunk(micro_batches))
      (torch::mse_loss(model(x), x.sin()) / micro_batches).backward();
    recorder.step(optimizer);
  }
}

}  // namespace

TEST(MyLoop, MayAccumulate) {
  EXPECT_THAT(lockstep::diff([] { train(1); }, [] { train(4); }, {"--no-speed"}), lockstep::Passes());
}
