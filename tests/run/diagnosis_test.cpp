#include "harness/core/system/shell.hpp"
#include "tests/run/checks.hpp"

namespace lockstep {
namespace {

/// The transformer, which clips, with these gradients changed before that.
CaseResult with_gradients(const std::string& glob, const std::function<void(at::Tensor&)>& change) {
  TrainingConfig config = Case::make("transformer/accumulate").config;
  config.scenario.recipe.clip_norm = 1e-3;
  return check_changed(config, [&](Loop& loop) {
    loop.clip.wrap([&](const auto& clip) {
      for (const auto& [name, parameter] : loop.parameters) {
        if (matches(glob, name)) change(parameter.mutable_grad());
      }
      clip();
    });
  });
}

TEST(Clipping, DoesNotMoveTheBlameToATensorThatItOnlyScaled) {
  EXPECT_EQ(outcome_of(with_gradients("embedding.weight", [](at::Tensor& gradient) { gradient.abs_().add_(0.1); })),
            "gradient-differs at step 0 in grad/embedding.weight");
}

TEST(Clipping, IsTakenOutOfTheFactor) {
  EXPECT_NEAR(
      with_gradients("embedding.weight", [](at::Tensor& gradient) { gradient.mul_(3); }).finding.value().factor.value(),
      3, 1e-6);
  // Now only the reference is clipped.
  EXPECT_NEAR(with_gradients("*", [](at::Tensor& gradient) { gradient.mul_(1e-5); }).finding.value().factor.value(),
              1e-5, 1e-9);
}

TEST(DroppedSamples, AreNotBlamedOnTheNoise) {
  const CaseResult result = check_changed(Case::make("transformer/accumulate").config, [](Loop& loop) {
    loop.differentiate.wrap([](const auto& differentiate, MicroBatch micro_batch) {
      micro_batch.batch = micro_batch.batch.map([](const at::Tensor& all) { return all.slice(0, 1); });
      return differentiate(micro_batch);
    });
  });
  EXPECT_EQ(outcome_of(result), "forward-differs at step 0 in noise/0");
}

}  // namespace
}  // namespace lockstep
