// A program written against the second release, which uses all that it added to the public interface. Later releases
// add files beside this one and leave it as it is.

#include <lockstep/gtest.hpp>
#include <lockstep/lockstep.hpp>

namespace second_release {

namespace ls = lockstep;
namespace nn = torch::nn;

struct Towers : nn::Module {
  nn::Linear left = register_module("left", nn::Linear(4, 4));
  nn::Linear right = register_module("right", nn::Linear(4, 4));
};

ls::Batch batch_of(ls::Draw& draw) { return {{"x", draw.normal({4})}}; }

std::shared_ptr<torch::optim::Optimizer> rmsprop(const ls::Tensors& parameters) {
  return std::make_shared<torch::optim::RMSprop>(parameters.values(), 0.01);
}

ls::Scenario<Towers> contrastive() {
  const ls::MakeOptimizer make = rmsprop;
  return {.model = [] { return std::make_shared<Towers>(); },
          .batch = batch_of,
          .loss =
              [](Towers& net, const ls::Batch& batch, ls::Context& context) {
                const at::Tensor logits = net.left(batch["x"]).matmul(context.all_gather(net.right(batch["x"])).t());
                const at::Tensor own = at::arange(logits.size(0), at::kLong) + context.first_row();
                const double weight = context.turn() == 0 ? 1 : 2;
                return ls::Loss{weight * at::cross_entropy_loss(logits, own)};
              },
          .recipe = {.turns = {ls::Turn{.trains = {"left."}, .optimizer = ls::Adam{}, .steps = 2},
                               ls::Turn{.trains = {"right."}, .make_optimizer = make}}}};
}

struct Recurrent : nn::Module {
  nn::Linear cell = register_module("cell", nn::Linear(4, 4));
  at::Tensor state = register_buffer("state", at::zeros({8, 4}));
};

ls::Loss carry(Recurrent& net, const ls::Batch& batch, ls::Context& /*context*/) {
  const at::Tensor next = net.cell(batch["x"] + net.state).tanh();
  net.state.copy_(next.detach());
  return {next.square().mean(1)};
}

ls::Scenario<Recurrent> recurrent() {
  return {.model = [] { return std::make_shared<Recurrent>(); },
          .batch = batch_of,
          .loss = carry,
          .recipe = {.make_optimizer = rmsprop},
          .defaults = {.batch = 8},
          .carried = {{"state", 0}}};
}

ls::Scenario<ls::Scripted> scripted() {
  return {.model =
              [] {
                torch::jit::Module module("Scale");
                module.register_attribute("training", c10::BoolType::get(), true);
                module.register_parameter("scale", torch::randn({4}).requires_grad_(), false);
                module.define("def forward(self, x):\n  return x * self.scale\n");
                return std::make_shared<ls::Scripted>(module);
              },
          .batch = batch_of,
          .loss = [](ls::Scripted& net, const ls::Batch& batch,
                     ls::Context&) { return ls::Loss{net.forward({batch["x"]}).toTensor().square().mean(1)}; }};
}

const bool kRegistered =
    ls::register_scenario("contrastive", contrastive) && ls::register_scenario("recurrent", recurrent) &&
    ls::register_scenario("scripted", scripted) &&
    ls::register_mode("float-only",
                      ls::Mode<Recurrent>{.scenarios = {"recurrent"}, .loss = carry, .has_float64 = false});

TEST(SecondRelease, ScenariosOfRealTrainingsPass) {
  for (const std::string name : {"contrastive/ddp", "recurrent/ddp", "recurrent/float-only", "scripted/fsdp"})
    EXPECT_THAT(ls::check(name), ls::Passes());
}

void train(double scale) {
  torch::manual_seed(0);
  Towers net;
  torch::optim::SGD optimizer(net.parameters(), 0.1);
  ls::Recorder recorder(net, optimizer);
  for (int step = 0; step < 20; ++step) {
    optimizer.zero_grad();
    const at::Tensor hidden = net.left(torch::randn({8, 4})).tanh();
    const at::Tensor output = net.right(hidden.detach().lerp(hidden, scale));
    output.square().mean().backward();
    recorder.compare("output", output);
    recorder.step(optimizer);
  }
}

void train_in_turns() {
  torch::manual_seed(0);
  Towers net;
  torch::optim::SGD left(net.left->parameters(), 0.1);
  torch::optim::Adam right(net.right->parameters());
  const ls::Recorder::Modules modules{{"left", *net.left}, {"right", *net.right}};
  const ls::Recorder::Optimizers optimizers{left, right};
  ls::Recorder recorder(modules, optimizers);
  const auto closure = [&] {
    net.zero_grad();
    const at::Tensor loss = net.right(net.left(torch::ones({2, 4}))).square().mean();
    loss.backward();
    return loss;
  };
  for (int step = 0; step < 20; ++step) {
    recorder.step(left, closure);
    recorder.step(right, closure);
  }
}

TEST(SecondRelease, LoopsAreSidesOfDiff) {
  const ls::Outcome same = ls::diff(train_in_turns, train_in_turns, {"--no-speed"});
  EXPECT_THAT(same, ls::Passes());
  EXPECT_LT(same.working_resolution, 1e-3);
  const ls::Outcome wrong = ls::diff([] { train(1); }, [] { train(0.5); });
  EXPECT_EQ(wrong.verdict, "diverged");
  EXPECT_EQ(wrong.layer, "left");
  EXPECT_EQ(ls::diff("true", "true").verdict, "error");
}

}  // namespace second_release
