// A program written against the first release, which uses all of its public interface. Later releases add files beside
// this one and leave it as it is.

#include <lockstep/gtest.hpp>
#include <lockstep/lockstep.hpp>

namespace first_release {

namespace ls = lockstep;
namespace nn = torch::nn;

struct Net : nn::Module {
  nn::Conv2d patches = register_module("patches", nn::Conv2d(nn::Conv2dOptions(3, 4, 16).stride(16)));
  nn::BatchNorm2d norm = register_module("norm", nn::BatchNorm2d(4));  // found without its trait
  nn::Linear head = register_module("head", nn::Linear(16, 10));
  nn::Linear spare = register_module("spare", nn::Linear(2, 2));  // never used
  at::Tensor centre = register_buffer("centre", at::zeros({}));
};

ls::Batch batch_of(ls::Draw& draw) {
  const ls::Images images = draw.images();
  const at::Tensor stored = at::linspace(0, 1, 100, draw.dtype()).index_select(0, draw.samples());
  const at::Tensor shift = stored + draw.uniform() + draw.normal() + draw.shared_uniform();
  return {{"image", (images.pixels.to(draw.dtype()) / 255) + (shift.view({draw.rows(), 1, 1, 1}) / 10)},
          {"label", images.labels},
          {"count", draw.integers(3, {1}).squeeze(1) + 1}};
}

ls::Loss loss_of(Net& net, const ls::Batch& batch, ls::Context& context) {
  const ls::Context::Region attend = [](const at::Tensor& x, ls::Context& inner) {
    return inner.dropout(inner.causal_attention(x, x, x), inner.training() ? 0.1 : 0);
  };
  const at::Tensor features = net.norm(net.patches(batch["image"] - net.centre)).view({-1, 1, 4, 4});
  const at::Tensor logits =
      context.linear(context.region(features, attend).flatten(1), net.head->weight, net.head->bias);
  return {.per_sample = at::cross_entropy_loss(logits, batch["label"], {}, at::Reduction::None) * batch["count"],
          .outputs = {{"logits", logits}}};
}

ls::Scenario<Net> everything(ls::Size size) {
  return {
      .model = [] { return std::make_shared<Net>(); },
      .batch = batch_of,
      .loss = loss_of,
      .weight = [](const ls::Batch& batch) { return batch["count"].sum().item<double>(); },
      .recipe = {.optimizer =
                     ls::Adam{
                         .lr = 0.01, .beta1 = 0.8, .beta2 = 0.9, .eps = 1e-6, .weight_decay = 0.1, .decoupled = true},
                 .exempt_from_decay = [](const std::string& name) { return name.ends_with("bias"); },
                 .schedule = [](std::int64_t step) { return 1.0 / static_cast<double>(step + 1); },
                 .clip_norm = 1,
                 .ema_decay = 0.9},
      .initialize = [](Net& net, const ls::Batch& first) { net.centre.copy_(first["image"].mean()); },
      .after_update = [](Net& net) { net.head->weight.clamp_(-2, 2); },
      .has = {.images = true,
              .noise = true,
              .batch_norm = false,
              .regions = true,
              .attention = true,
              .linear = true,
              .inner_backward = false},
      .defaults = {.batch = size == ls::Size::Small ? 12 : 64,
                   .samples = 100,
                   .members = 1,
                   .dtype = at::kFloat,
                   .modes = {"ddp"}}};
}

ls::Scenario<nn::LinearImpl> line() {
  return {.model = [] { return std::make_shared<nn::LinearImpl>(4, 1); },
          .batch = [](ls::Draw& draw) { return ls::Batch{{"x", draw.normal({4})}}; },
          .loss = [](auto& model, const ls::Batch& batch,
                     ls::Context&) { return ls::Loss{model.forward(batch["x"]).square().squeeze(1)}; },
          .recipe = {.optimizer = ls::Sgd{.lr = 0.1, .momentum = 0, .weight_decay = 0.01}}};
}

ls::Scenario<nn::LinearImpl> broken() { throw std::runtime_error("no data file"); }

/// Right where `factor` is 1.
ls::Mode<nn::LinearImpl> by_hand(double factor, at::ScalarType arithmetic) {
  return {.scenarios = {"line"},
          .loss =
              [arithmetic](nn::LinearImpl& model, const ls::Batch& batch, ls::Context&) {
                at::Tensor y = batch["x"].mv(model.weight[0]) + model.bias;
                if (y.scalar_type() == at::kFloat) y = y.to(arithmetic).to(at::kFloat);
                return ls::Loss{y * y};
              },
          .gradients =
              [factor](const ls::Batch& batch, const ls::RunPasses& passes, const ls::Tensors& parameters) {
                passes(batch.map([](const at::Tensor& all) { return all.slice(0, 0, 3); }));
                passes(batch.map([](const at::Tensor& all) { return all.slice(0, 3); }));
                for (const at::Tensor& parameter : parameters.values()) parameter.mutable_grad().mul_(factor);
              },
          .update =
              [](ls::Update& update) {
                EXPECT_TRUE(update.slots.empty() && !update.recipe.clip_norm);
                for (const auto& [name, parameter] : update.parameters)
                  parameter.sub_(parameter.grad() + (parameter * update.weight_decay), update.lr);
              },
          .arithmetic = arithmetic};
}

const bool kRegistered =
    ls::register_scenario("everything", everything) && ls::register_scenario("line", line) &&
    ls::register_scenario("broken", broken) && ls::register_mode("by-hand", by_hand(1, at::kFloat)) &&
    ls::register_mode("in-half", by_hand(1, at::kHalf)) && ls::register_mode("doubled", by_hand(2, at::kFloat));

TEST(FirstRelease, AScenarioWithEveryPartPassesInItsModes) {
  ls::serve_if_rank();
  for (const std::string modes : {"ddp+checkpoint+fused-attention", "tensor-parallel", "resume"})
    EXPECT_THAT(ls::check("everything/" + modes), ls::Passes());
}

TEST(FirstRelease, AModeOfOnesOwnIsJudgedAndCombines) {
  EXPECT_LT(ls::check("line/by-hand+ddp").resolution, 1e-10);
  EXPECT_THAT(ls::check("line/by-hand+ddp"), ls::Passes());
  EXPECT_GT(ls::check("line/in-half").resolution, 1e-4);
  const ls::Outcome wrong = ls::check("line/doubled", {"--steps", "2"});
  EXPECT_THAT(wrong, ls::Diverges("gradient-scale"));
  EXPECT_THAT(wrong, testing::Not(ls::Passes()));
  EXPECT_EQ(std::tuple(wrong.passed, wrong.verdict, wrong.cause, wrong.step, wrong.tensor),
            std::tuple(false, "diverged", "gradient-scale", 0, "grad/bias"));
  const ls::Outcome skipped = ls::check("line/by-hand+fused-optimizer");
  EXPECT_THAT(skipped.message, testing::HasSubstr("each take over the update"));
  EXPECT_FALSE(skipped.passed);
}

TEST(FirstRelease, TheCommandLineGoesOnPastABrokenScenario) {
  std::array<std::string, 4> words{"mine", "check", "broken/accumulate", "line/doubled"};
  std::array argv{words[0].data(), words[1].data(), words[2].data(), words[3].data()};
  testing::internal::CaptureStdout();
  EXPECT_EQ(ls::main(argv.size(), argv.data()), 1);
  const std::string printed = testing::internal::GetCapturedStdout();
  EXPECT_THAT(printed, testing::HasSubstr("no data file"));
  const std::string message = ls::check("line/doubled").message;
  EXPECT_THAT(printed, testing::HasSubstr(message));
}

TEST(FirstRelease, NamedValuesKeepTheirOrder) {
  ls::Named<int> values{{"b", 1}};
  values.set("a", 2);
  values.merge({{"c", 3}}, "in/");
  EXPECT_EQ(values.values(), (std::vector{1, 2, 3}));
  EXPECT_EQ(values.under("in/")["c"], 3);
  EXPECT_EQ(values.find("c"), nullptr);
  EXPECT_EQ(std::distance(values.begin(), values.end()), values.size());
}

}  // namespace first_release
