#include <lockstep/lockstep.hpp>

using Net = torch::nn::SequentialImpl;

lockstep::Scenario<Net> regression() {
  return {
      .model =
          [] { return std::make_shared<Net>(torch::nn::Linear(8, 32), torch::nn::Tanh(), torch::nn::Linear(32, 8)); },
      .batch = [](lockstep::Draw& draw) { return lockstep::Batch{{"x", draw.normal({8})}}; },
      .loss =
          [](Net& net, const lockstep::Batch& batch, lockstep::Context&) {
            return lockstep::Loss{(net.forward(batch["x"]) - batch["x"].sin()).square().mean(1)};  // one value a sample
          },
      .recipe = {.optimizer = lockstep::Sgd{.lr = 0.1, .momentum = 0.9}},
  };
}

const bool kRegression = lockstep::register_scenario("regression", regression);
