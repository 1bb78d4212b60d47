// Many tiny models that see the same inputs, after pytorch/pytorch#120581.

#include <torch/nn/modules/linear.h>

#include <lockstep/scenario.hpp>

namespace lockstep {
namespace {

struct Member : torch::nn::Module {
  torch::nn::Linear fc = register_module("fc", torch::nn::Linear(2, 1));
};

Scenario<Member> ensemble(Size size) {
  return {
      .model = [] { return std::make_shared<Member>(); },
      .batch = [](Draw& draw) { return Batch{{"x", (draw.uniform({2}) * 2) - 1}}; },
      .loss = [](Member& member, const Batch& batch,
                 Context&) { return Loss{member.fc(batch["x"]).sigmoid().squeeze(1)}; },
      .recipe = {.optimizer = Adam{.lr = 0.05}},
      .defaults = {.batch = 32, .members = size == Size::Full ? 1024 : 8},
  };
}

const bool kHasEnsemble = register_scenario("ensemble", ensemble);

}  // namespace
}  // namespace lockstep
