#include <gtest/gtest.h>
#include <torch/torch.h>

#include <random>

#include "tests/run/checks.hpp"
#include "tests/scratch_folder.hpp"

namespace lockstep {
namespace {

struct Net : torch::nn::Module {
  torch::nn::Linear first = register_module("first", torch::nn::Linear(5, 16));
  torch::nn::Linear last = register_module("last", torch::nn::Linear(16, 3));
  at::Tensor unused = register_parameter("unused", torch::ones({2}));
  at::Tensor frozen = register_parameter("frozen", torch::ones({3}), false);
};

using Middle = std::function<at::Tensor(const at::Tensor&)>;

/// A model that the product does not ship, under data-parallel.
TrainingConfig small_config(const Middle& middle = [](const at::Tensor& x) { return x.relu(); }) {
  TrainingConfig config = Case::make("vgg16/data-parallel").config;
  config.scenario = detail::erase(Scenario<Net>{
      .model = [] { return std::make_shared<Net>(); },
      .batch = [](Draw& draw) { return Batch{{"x", draw.normal({5})}, {"y", draw.normal({3})}}; },
      .loss =
          [middle](Net& net, const Batch& batch, Context&) {
            return Loss{(net.last(middle(net.first(batch["x"]))) * net.frozen - batch["y"]).square().sum(1)};
          },
      .recipe = {.optimizer = Adam{.weight_decay = 0.01}, .ema_decay = 0.9}});
  return config;
}

/// Runs `action` before the update of one step.
std::function<void(Loop&)> at_step(std::int64_t step, const std::function<void(Loop&)>& action) {
  return [=](Loop& loop) {
    loop.schedule.then([=, &loop] {
      if (loop.index == step) action(loop);
    });
  };
}

TEST(Check, PassesAModelWithUnusedAndFrozenParameters) { EXPECT_EQ(outcome_of(check_config(small_config())), "pass"); }

TEST(Check, CatchesTwiceTheResolutionInAnyTensorAndStep) {
  const TrainingConfig config = small_config();
  const double resolution = check_config(config).resolution.value();
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  for (const std::string name : {"first.weight", "first.bias", "last.weight", "last.bias"}) {
    const auto step = static_cast<std::int64_t>(random() % 3);
    const auto plant = [&](Loop& loop) {
      const at::Tensor gradient = loop.parameters[name].grad();
      std::vector<at::Tensor> flat;
      for (const auto& item : gradients_of(loop.parameters)) flat.push_back(item.second.flatten());
      const at::Tensor typical = (at::cat(flat).square().mean() * gradient.numel()).sqrt();
      gradient.view(-1)[0] += 2 * resolution * at::max(gradient.norm(), typical);
    };
    EXPECT_EQ(outcome_of(check_changed(config, at_step(step, plant))),
              fmt::format("gradient-differs at step {} in grad/{}", step, name));
  }
}

TEST(Check, JudgesALateStepAsSharplyAsTheFirst) {
  const auto nudge = [](Loop& loop) { loop.optimizer->schedule(1 + 1e-12); };
  EXPECT_EQ(outcome_of(check_changed(small_config(), at_step(60, nudge), 70)), "learning-rate at step 60 in lr");
}

TEST(Check, DoesNotCopyABugAlongWithTheState) {
  const auto drop_slots = [](Loop& loop) {
    loop.between_steps.then([&loop] {
      if (loop.index == 2) loop.optimizer->load({});
    });
  };
  EXPECT_EQ(outcome_of(check_changed(small_config(), drop_slots)), "stale-state at step 2 in optim/first.weight/step");

  const auto other_order = [](Loop& loop) { loop.sample = [&loop] { return loop.loader.samples(loop.index % 3, 0); }; };
  EXPECT_EQ(outcome_of(check_changed(small_config(), other_order, 5)), "inputs-differ at step 3 in input/sample");
}

TEST(Check, MeetsTheShortBatch) {
  const auto divide_by_full_batch = [](Loop& loop) {
    loop.forward.wrap([&loop](const auto& forward, MicroBatch micro_batch) {
      micro_batch.weight = static_cast<double>(loop.config.batch);
      return forward(micro_batch);
    });
  };
  EXPECT_EQ(outcome_of(check_changed(small_config(), divide_by_full_batch)), "gradient-scale at step 2 in loss");
}

TEST(Check, ZeroGradientsThatDecayAnUnusedParameterAreFound) {
  const auto zeros = [](Loop& loop) { loop.parameters["unused"].mutable_grad() = at::zeros({2}, loop.config.dtype()); };
  EXPECT_EQ(outcome_of(check_changed(small_config(), at_step(0, zeros))), "update-differs at step 0 in param/unused");
}

TEST(Check, SeesAFaultThatVanishesInFloat64) {
  const auto round_average = [](Loop& loop) {
    loop.update_average.then([&loop] {
      if (loop.config.dtype() == at::kDouble) return;
      for (const auto& item : loop.average) item.second.copy_(item.second.to(at::kBFloat16));
    });
  };
  EXPECT_EQ(outcome_of(check_changed(small_config(), round_average)), "stale-state at step 0 in ema/first.weight");
}

TEST(Check, NamesAnOperatorThatNarrowsAndDoesNotDiverge) {
  const CaseResult result = check_config(small_config([](const at::Tensor& x) {
    const at::Tensor narrow = x.to(at::kFloat);
    return narrow.mm(at::ones({16, 16}).tril() / 7).tanh().to(x.dtype());
  }));
  ASSERT_EQ(outcome_of(result), "pass");
  EXPECT_GT(*result.resolution, 1e-5);
  EXPECT_SAYS(result.notes.at(0), "narrowed to float32 by aten::to");
}

TEST(Check, NamesAnOperatorWithNoDeterministicKernelAndGoesOn) {
  const CaseResult result = check_config(small_config([](const at::Tensor& x) {
    at::zeros({2}).put_(at::zeros({1}, at::kLong), at::ones({1}));
    return x.relu();
  }));
  ASSERT_EQ(outcome_of(result), "pass");
  EXPECT_EQ(result.notes.at(0), "put_ has no deterministic kernel.");
}

TEST(Check, StockNoiseGetsASharpVerdictWhateverItsLayout) {
  for (const Middle& middle : std::vector<Middle>{
           [](const at::Tensor& x) { return at::dropout(x, 0.5, true); },
           // As long as a shard, and before the samples.
           [](const at::Tensor& x) { return at::dropout(x.expand({6, -1, -1}), 0.5, true).mean(0); },
           [](const at::Tensor& x) { return at::feature_dropout(x.view({-1, 2, 2}), 0.5, true).view({-1, 16}); },
           [](const at::Tensor& x) { return x + at::randn_like(x) * at::rand({16}, x.options()); }}) {
    const CaseResult result = check_config(small_config(middle));
    ASSERT_EQ(outcome_of(result), "pass");
    EXPECT_LT(*result.resolution, 1e-10);
  }
}

TEST(Check, StockDropoutThatRepeatsAcrossStepsIsFound) {
  const TrainingConfig config = small_config([](const at::Tensor& x) { return at::dropout(x, 0.5, true); });
  const auto reseed = [](Loop& loop) { loop.between_steps.then([&loop] { loop.noise_drawn = 0; }); };
  EXPECT_EQ(outcome_of(check_changed(config, reseed)), "random-stream at step 1 in noise/0");
}

TEST(Check, AnyOtherDrawIsNamedAndNoAlarm) {
  const TrainingConfig config =
      small_config([](const at::Tensor& x) { return std::get<0>(at::native_dropout(x, 0.5, true)); });
  EXPECT_SAYS(outcome_of(check_config(config)),
              "inconclusive: The model draws from LibTorch's global generator through aten::native_dropout");
}

TEST(Check, AModelThatMixesSamplesDivergesUnderReplicas) {
  const TrainingConfig config = small_config([](const at::Tensor& x) { return x - x.mean(0); });
  EXPECT_EQ(outcome_of(check_config(config)), "forward-differs at step 0 in output/sample_loss");
}

TEST(Check, NansInTheReferenceAreInconclusive) {
  EXPECT_EQ(check_config(small_config([](const at::Tensor& x) { return x.log(); })).verdict, Verdict::Inconclusive);
}

TEST(Check, AnExceptionOnAReplicaIsAnErrorWithItsMessage) {
  const auto fail = [](Loop& loop) { loop.backward = [](const at::Tensor&) { throw std::runtime_error("no luck"); }; };
  EXPECT_EQ(outcome_of(check_changed(small_config(), fail)), "error: no luck");
}

TEST(Check, RunningOutOfMemorySaysWhatToDo) {
  const auto hoard = [](Loop& loop) { loop.update = [] { at::empty({std::int64_t{1000000000} * 1000000}); }; };
  EXPECT_SAYS(outcome_of(check_changed(small_config(), hoard)), "error: out of memory. A check holds");
}

TEST(Check, LeavesGlobalSettingsAsTheyWere) {
  const at::Tensor generator = at::detail::getDefaultCPUGenerator().get_state();
  check_config(small_config());
  EXPECT_FALSE(at::globalContext().deterministicAlgorithms());
  EXPECT_TRUE(at::detail::getDefaultCPUGenerator().get_state().equal(generator));
}

}  // namespace
}  // namespace lockstep
