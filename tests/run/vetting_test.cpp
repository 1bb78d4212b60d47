#include <lockstep/lockstep.hpp>
#include <regex>

#include "tests/run/checks.hpp"
#include "tests/scratch_folder.hpp"

namespace lockstep {
namespace {

struct Vetted : torch::nn::Module {
  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(3, 2));
  torch::nn::Linear forgotten{2, 2};
};

Scenario<Vetted> sound() {
  return {
      .model = [] { return std::make_shared<Vetted>(); },
      .batch = [](Draw& draw) { return Batch{{"x", draw.normal({3})}}; },
      .loss = [](Vetted& net, const Batch& batch, Context&) { return Loss{net.layer(batch["x"]).square().sum(1)}; }};
}

/// Registers a scenario with one change, and checks it in a mode.
Outcome outcome_with(const std::function<void(Scenario<Vetted>&)>& change, const std::string& mode = "accumulate") {
  const std::string name = "vetted-" + std::to_string(registry().scenarios.size());
  detail::add_scenario(name, [change](Size) {
    Scenario<Vetted> scenario = sound();
    change(scenario);
    return detail::erase(scenario);
  });
  return check(name + "/" + mode);
}

std::string mistake_with(const std::function<void(Scenario<Vetted>&)>& change, const std::string& mode = "accumulate") {
  const Outcome outcome = outcome_with(change, mode);
  EXPECT_EQ(outcome.verdict, "error");
  return std::regex_replace(outcome.message, std::regex("\\s+"), " ");
}

auto forward_of(const std::function<at::Tensor(Vetted&, const at::Tensor&)>& forward) {
  return [forward](Scenario<Vetted>& scenario) {
    scenario.loss = [forward](Vetted& net, const Batch& batch, Context&) { return Loss{forward(net, batch["x"])}; };
  };
}

auto data_of(const std::function<at::Tensor(Draw&)>& make) {
  return
      [make](Scenario<Vetted>& scenario) { scenario.batch = [make](Draw& draw) { return Batch{{"x", make(draw)}}; }; };
}

TEST(Vetting, NamesAMistakeInTheForwardPass) {
  using Forward = at::Tensor (*)(Vetted&, const at::Tensor&);
  for (const auto& [forward, complaint] : std::vector<std::pair<Forward, std::string>>{
           {[](Vetted& net, const at::Tensor& x) { return net.layer(x); }, "the loss has the shape [5, 2]"},
           {[](Vetted&, const at::Tensor&) { return at::Tensor(); }, "the loss is undefined"},
           {[](Vetted& net, const at::Tensor& x) { return net.layer(x).sum(1).detach(); },
            "depends on no trainable parameter"},
           {[](Vetted& net, const at::Tensor& x) { return net.forgotten(net.layer(x)).sum(1); }, "is not registered"},
           {[](Vetted& net, const at::Tensor& x) { return net.layer(x).mm(at::eye(2)).sum(1); },
            "a hard-coded float32"},
           {[](Vetted&, const at::Tensor&) -> at::Tensor { throw std::range_error("oops"); },
            "in the scenario's forward pass: oops"},
           {[](Vetted&, const at::Tensor&) -> at::Tensor { throw 1; },
            "no std::exception"}}) {  // NOLINT: the mistake itself
    EXPECT_SAYS(mistake_with(forward_of(forward)), complaint);
  }
}

TEST(Vetting, NamesAMistakeInTheData) {
  EXPECT_SAYS(mistake_with(data_of([](Draw& draw) { return at::randn({draw.rows(), 3}, draw.dtype()); })),
              "the data is not seeded: the batch's 'x'");
  EXPECT_SAYS(mistake_with(data_of([](Draw& draw) { return draw.normal({3}).to(at::kFloat); })),
              "The batch's 'x' stays so");
}

TEST(Vetting, NamesAMistakeInTheSetUp) {
  EXPECT_SAYS(mistake_with([](auto& scenario) { scenario.loss = nullptr; }), "the scenario has no .loss");
  EXPECT_SAYS(mistake_with([](auto& scenario) { scenario.defaults.modes = {"dpp"}; }), "'dpp', which is no mode");
  EXPECT_SAYS(mistake_with([](auto&) { throw std::range_error("no file"); }), "in the scenario's set-up: no file");
  EXPECT_SAYS(mistake_with([](auto& scenario) { scenario.model = [one = scenario.model()] { return one; }; }),
              "the very same");
  const auto counted = [](auto& scenario) {
    scenario.model = [made = std::make_shared<int>()] {
      auto net = std::make_shared<Vetted>();
      net->layer->bias.detach().fill_(++*made);
      return net;
    };
  };
  EXPECT_SAYS(mistake_with(counted), "the model is not seeded: 'layer.bias'");
}

TEST(Vetting, NamesDataThatIsShorterThanItsCount) {
  EXPECT_SAYS(mistake_with(
                  data_of([](Draw& draw) { return at::ones({100, 3}, draw.dtype()).index_select(0, draw.samples()); })),
              "fewer than 50000 samples");
}

TEST(Vetting, AModeThatIsNeverCalledOnDoesNotPass) {
  EXPECT_SAYS(mistake_with([](auto& scenario) { scenario.has.regions = true; }, "checkpoint"),
              "never calls Context::region");
  EXPECT_SAYS(mistake_with([](auto& scenario) { scenario.has.attention = true; }, "fused-attention"),
              "never calls Context::causal_attention");
}

TEST(Vetting, NamesAModeForNoScenario) {
  Registry mine{.modes = {{"fast", {.scenarios = {"grru"}}}}};
  EXPECT_SAYS(mine.first_mistake().value_or(""), "'grru', which is no scenario");
  mine.scenarios.set("grru", nullptr);
  EXPECT_FALSE(mine.first_mistake());
}

TEST(Vetting, LetsAnInputTakeAGradient) {
  const auto through_input = [](Vetted& net, const at::Tensor& x) {
    return net.layer(x.detach().requires_grad_()).square().sum(1);
  };
  EXPECT_THAT(outcome_with(forward_of(through_input)), Passes());
}

}  // namespace
}  // namespace lockstep
