// Correct CUDA kernels whose habits differ from the CPU's must raise no alarm, and wrong ones must.

#include <c10/util/ScopeExit.h>

#include "tests/simulated/checks.hpp"
#include "tests/simulated_gpu/attention.hpp"

namespace lockstep {
namespace {

const Judgement& check_named(const CaseResult& result, const std::string& name) {
  const auto found = std::ranges::find(result.checks, name, &Judgement::check);
  return result.checks.at(found - result.checks.begin());
}

TrainingConfig fused_adam_with(double beta2) {
  TrainingConfig config = small_config_on_gpu("fused-optimizer");
  config.scenario.recipe.optimizer = Adam{.beta2 = beta2};
  return config;
}

TEST(FusedAdam, MayRoundItsDecaysToFloat32) {
  EXPECT_EQ(outcome_of(check_config(config_on_gpu("ensemble/fused-optimizer"))), "pass");
  for (const double beta2 : {0.95, 0.999, 0.9999, 0.99999})
    EXPECT_EQ(outcome_of(check_config(fused_adam_with(beta2))), "pass") << beta2;
}

TEST(FusedAdam, MayNotTakeAStepThatIsAThousandthTooLong) {
  const auto overshoot = [](Loop& loop) {
    loop.update.wrap([&loop](const auto& update) {
      const at::Tensor weight = loop.parameters["weight"];
      const at::Tensor before = weight.clone();
      update();
      if (weight.scalar_type() == at::kFloat) weight.add_(weight - before, 1e-3);
    });
  };
  EXPECT_SAYS(outcome_of(check_changed(fused_adam_with(0.999), overshoot)), "at step 0 in param/weight");
}

const std::array kAttending{"transformer/fused-attention", "transformer/fused-attention+amp-bf16",
                            "transformer/fused-attention+amp-fp16", "canary-masked-rows/fused-optimizer"};

TEST(GpuAttention, IsAuditedAndRepeatsInEveryCaseOfAProcess) {
  for (const char* name : kAttending) {
    const CaseResult result = check_config(config_on_gpu(name));
    ASSERT_EQ(outcome_of(result), "pass") << name;
    EXPECT_THAT(check_named(result, kKernelCheck).unjudged,
                testing::Each(testing::Not(testing::HasSubstr("attention"))))
        << name;
    EXPECT_EQ(check_named(result, "repeatability").verdict, Verdict::Identical) << name;
  }
}

TEST(GpuAttention, RepeatsOnRanks) {
  const Outcome outcome = check("transformer/ddp+fused-attention", {"--device", "cuda", "--steps", "2"});
  EXPECT_THAT(outcome, Passes());
  EXPECT_SAYS(outcome.message, "Memory Efficient attention");
}

TEST(GpuAttention, DoesNotExcuseAModeThatDoesNotRepeat) {
  int made = 0;
  const auto vary = [&](Loop& loop) {
    loop.clip.then([&loop, ulps = ++made] {
      loop.parameters["norm.bias"].grad().mul_(1 + (ulps * (loop.config.dtype() == at::kFloat ? 0x1p-23 : 0)));
    });
  };
  EXPECT_SAYS(outcome_of(check_changed(config_on_gpu(kAttending[0]), vary)), "not-repeatable at step 0");
}

/// Makes one result of the forward or the backward kernel so much too large.
std::string outcome_with_wrong_attention(const char* name, bool backward, std::size_t result, double error) {
  simulated::attention_defect() = [=](const simulated::Launch& launch, torch::jit::Stack& results) {
    if (launch.op.schema().name().ends_with("_backward") == backward) results[result].toTensor().mul_(1 + error);
  };
  const auto mend = c10::make_scope_exit([] { simulated::attention_defect() = nullptr; });
  const CaseResult found = check_changed(config_on_gpu(name), [](Loop&) {}, 1);
  return found.finding ? fmt::format("{} {}", id_of(found.finding->cause), found.finding->evidence.at(0)) : "none";
}

TEST(GpuAttention, AWrongKernelIsNamed) {
  EXPECT_SAYS(outcome_with_wrong_attention(kAttending[0], false, 0, 1e-4),
              "kernel-error aten::_scaled_dot_product_efficient_attention(");
  for (std::size_t gradient = 0; gradient < 3; ++gradient) {
    EXPECT_SAYS(outcome_with_wrong_attention(kAttending[0], true, gradient, 1e-4),
                "kernel-error aten::_scaled_dot_product_efficient_attention_backward(");
  }
  EXPECT_SAYS(outcome_with_wrong_attention(kAttending[2], true, 1, 0.03),
              "kernel-error aten::_scaled_dot_product_cudnn_attention_backward(");
}

}  // namespace
}  // namespace lockstep
