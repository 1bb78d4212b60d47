// A user's kernel that the dispatcher never sees, between the second and the third of four layers.

#include <gtest/gtest.h>
#include <torch/torch.h>

#include <lockstep/mode.hpp>

#include "tests/run/checks.hpp"

namespace lockstep {
namespace {

struct FourLayers : torch::nn::Module {
  torch::nn::Linear l1 = register_module("l1", torch::nn::Linear(8, 16));
  torch::nn::Linear l2 = register_module("l2", torch::nn::Linear(16, 16));
  torch::nn::Linear l3 = register_module("l3", torch::nn::Linear(16, 16));
  torch::nn::Linear l4 = register_module("l4", torch::nn::Linear(16, 8));

  Loss run(const Batch& batch, const std::function<at::Tensor(const at::Tensor&)>& between) {
    const at::Tensor y = l4(at::silu(l3(between(l2(at::silu(l1(batch["x"])))))));
    return {(y - batch["x"].sin()).square().mean(1), {{"y", y}}};
  }
};

/// Factors on the kernel's float32 results.
struct Defect {
  double last_value = 1;
  double every_slope = 1;
  double last_slope = 1;
};

template <class T>
void raw_tanh(const at::Tensor& x, const at::Tensor& y, const at::Tensor& slopes, Defect defect) {
  if (!std::is_same_v<T, float>) defect = {};
  for (std::int64_t i = 0; i < x.numel(); ++i) {
    const bool last = (i + 1) % x.size(1) == 0;
    const T value = std::tanh(static_cast<const T*>(x.data_ptr())[i]);
    static_cast<T*>(y.data_ptr())[i] = value * (last ? defect.last_value : 1);
    static_cast<T*>(slopes.data_ptr())[i] = (1 - (value * value)) * defect.every_slope * (last ? defect.last_slope : 1);
  }
}

struct RawTanh : torch::autograd::Function<RawTanh> {
  static at::Tensor forward(torch::autograd::AutogradContext* node, const at::Tensor& x, Defect defect,
                            bool floats_only) {
    const bool floats = floats_only || x.scalar_type() == at::kFloat;
    const at::Tensor y = at::empty(x.sizes(), floats ? at::kFloat : at::kDouble);
    const at::Tensor slopes = at::empty_like(y);
    (floats ? raw_tanh<float> : raw_tanh<double>)(x, y, slopes, defect);
    node->save_for_backward({slopes.to(x.dtype())});
    return y.to(x.dtype());
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* node,
                                                 const torch::autograd::variable_list& incoming) {
    return {incoming[0] * node->get_saved_variables()[0], {}, {}};
  }
};

Scenario<FourLayers> four_layers() {
  return {.model = [] { return std::make_shared<FourLayers>(); },
          .batch = [](Draw& draw) { return Batch{{"x", draw.normal({8})}}; },
          .loss = [](FourLayers& model, const Batch& batch,
                     Context&) { return model.run(batch, [](const at::Tensor& x) { return x.tanh(); }); },
          .recipe = {.optimizer = Adam{}}};
}

CaseResult check_kernel(Defect defect, bool floats_only = false, bool has_float64 = true, const Options& options = {}) {
  const Registry before = registry();
  register_scenario("four", four_layers);
  register_mode("raw", Mode<FourLayers>{.loss =
                                            [=](FourLayers& model, const Batch& batch, Context&) {
                                              return model.run(batch, [&](const at::Tensor& x) {
                                                return RawTanh::apply(x, defect, floats_only);
                                              });
                                            },
                                        .has_float64 = has_float64});
  CaseResult result = check_case(Case::make("four/raw", options), [](const std::string&) {});
  registry() = before;
  return result;
}

std::string cause_and_layer(const CaseResult& result) {
  if (!result.finding || !result.finding->location) return outcome_of(result);
  return fmt::format("{} in {}", id_of(result.finding->cause), result.finding->location->layer);
}

TEST(OwnKernel, ARightOnePassesSharplyInFloat32) {
  const CaseResult result = check_kernel({});
  ASSERT_EQ(outcome_of(result), "pass");
  EXPECT_LE(result.working.value().error, 2e-4);
}

TEST(OwnKernel, AnErrorInFloat32AloneIsLocated) {
  EXPECT_EQ(cause_and_layer(check_kernel({.last_value = 1.001})), "forward-differs in l3");
  EXPECT_EQ(cause_and_layer(check_kernel({.every_slope = 1.0001})), "gradient-scale in l2");
  EXPECT_EQ(cause_and_layer(check_kernel({.last_slope = 1.01})), "gradient-differs in l2");
}

TEST(OwnKernel, AnOutputThatOnlyTheLayersFindWrongGetsThePlaceAndNoListOfCauses) {
  const Finding finding = check_kernel({.last_value = 1.001}).finding.value();
  ASSERT_TRUE(finding.tensor.starts_with("cut/")) << finding.tensor;
  EXPECT_EQ(finding.advice, "Look at the forward pass of the code between l2 and l3.");
}

TEST(OwnKernel, AWrongForwardPassDoesNotHideAWrongGradient) {
  const CaseResult result = check_kernel({.last_value = 1.001, .every_slope = 1.9});
  EXPECT_EQ(result.checks.at(1).verdict, Verdict::Diverged) << result.checks.at(1).check;
}

TEST(OwnKernel, OneThatMisreadsFloat64IsToldToSaySo) {
  const CaseResult result = check_kernel({}, /*floats_only=*/true);
  EXPECT_NE(result.finding.value().advice.find("has_float64 = false"), std::string::npos) << outcome_of(result);
}

TEST(OwnKernel, OneWithoutFloat64IsJudgedInItsOwnFormat) {
  const CaseResult result = check_kernel({}, /*floats_only=*/true, /*has_float64=*/false);
  ASSERT_EQ(outcome_of(result), "pass");
  EXPECT_LE(result.working.value().error, 2e-4);
  EXPECT_EQ(cause_and_layer(check_kernel({.every_slope = 1.001}, true, false)), "gradient-scale in l2");
}

TEST(OwnKernel, AnErrorThatTheUserAllowsStaysAllowed) {
  Options options;
  options.tolerances = {{.cases = "four/raw", .keys = "grad/*", .gap = 0.01, .reason = "approximate"}};
  EXPECT_EQ(outcome_of(check_kernel({.every_slope = 1.001}, false, true, options)), "pass");
  options.tolerances.push_back({.cases = "four/raw", .keys = "cut/l2.*", .gap = 0.002, .reason = "approximate"});
  EXPECT_EQ(outcome_of(check_kernel({.every_slope = 1.001}, false, true, options)), "pass");
  EXPECT_EQ(cause_and_layer(check_kernel({.every_slope = 1.005}, false, true, options)), "gradient-scale in l2");
}

TEST(RoundedUpdates, AStepThatIsAThirdTooLongInBfloat16AloneIsFound) {
  const auto lengthen = [](Loop& loop) {
    if (loop.config.storage == Precision::Float64) return;
    loop.update.wrap([&loop](const auto& update) {
      const Tensors before = copy_of(loop.parameters);
      update();
      for (const auto& [name, parameter] : loop.parameters) parameter.add_(parameter - before[name], 0.3);
    });
  };
  EXPECT_EQ(outcome_of(check_changed(Case::make("canary-bf16-adam/resume").config, lengthen)),
            "update-differs at step 0 in param/first.weight");
}

}  // namespace
}  // namespace lockstep
