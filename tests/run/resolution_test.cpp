// A stated resolution is a promise: in every mode, a gradient error of twice its size is caught wherever it is.

#include <gtest/gtest.h>

#include <random>
#include <regex>

#include "harness/torch/run/ranks.hpp"
#include "tests/run/checks.hpp"

namespace lockstep {
namespace {

struct Plant {
  std::int64_t step;
  std::uint64_t pick;
  double size;
  std::string* outcome;  ///< gets the one that is due
};

/// A trainer with one wrong gradient.
class Planted final : public Training {
 public:
  Planted(std::unique_ptr<Training> right, Plant plant) : right_(std::move(right)), plant_(plant) {}

  Tensors enter() override { return right_->enter(); }
  Tensors evaluate() override { return right_->evaluate(); }
  double train(std::int64_t steps) override { return right_->train(steps); }
  Judgement audited() override { return right_->audited(); }

  Tensors step() override {
    Tensors record = right_->step();
    if (taken_++ != plant_.step) return record;
    const Tensors gradients = record.under("grad/");
    const auto& [name, gradient] =
        *std::next(gradients.begin(), static_cast<std::ptrdiff_t>(plant_.pick % gradients.size()));
    const at::Tensor all = at::cat(gradients.map([](const at::Tensor& each) { return each.flatten(); }).values());
    const at::Tensor scale = at::max(gradient.norm(), (all.square().mean() * gradient.numel()).sqrt());
    const at::Tensor direction =
        at::randn(gradient.sizes(), at::detail::createCPUGenerator(plant_.pick)).to(gradient.options());
    // Any error in a single number is a factor.
    *plant_.outcome = fmt::format("gradient-{} at step {} in grad/{}", gradient.numel() == 1 ? "scale" : "differs",
                                  plant_.step, name);
    record.set("grad/" + name, gradient + direction * (plant_.size * scale / direction.norm()));
    return record;
  }

 private:
  std::unique_ptr<Training> right_;
  Plant plant_;
  std::int64_t taken_ = 0;
};

/// The slow ones are the modes with ranks, but for `ddp`.
std::vector<std::string> modes(bool slow) {
  const std::regex is_slow("ddp-sync-bn|fsdp|pipeline|sharded-optimizer|tensor-parallel");
  std::vector<std::string> names;
  for (const auto& mode : registry().modes) {
    if (std::regex_match(mode.first, is_slow) == slow) names.push_back(mode.first);
  }
  return names;
}

/// The cheapest scenario with many tensors that the mode fits.
Case case_for(const std::string& mode) {
  for (const char* scenario : {"transformer/", "vgg16/", "vgg16-bn/", "ensemble/"}) {
    Case chosen = Case::make(scenario + mode,
                             {.seed = 11, .batch = 8, .members = mode == "vmap" ? std::optional(2) : std::nullopt});
    if (!chosen.unfit) return chosen;
  }
  throw std::logic_error("no scenario fits " + mode);
}

class Resolution : public testing::TestWithParam<std::string> {};

TEST_P(Resolution, TwiceThatErrorIsCaughtInAnyTensorAndStep) {
  const Ranks ranks({});
  const Case chosen = case_for(GetParam());
  if (chosen.unavailable) GTEST_SKIP() << *chosen.unavailable;
  const CaseResult correct = check_case(chosen, [](const std::string&) {});
  ASSERT_EQ(outcome_of(correct), "pass");

  std::mt19937_64 random(std::hash<std::string>()(GetParam()));
  for (int planted = 0; planted < 3;) {
    std::string due;
    const Plant plant{.step = static_cast<std::int64_t>(random() % kDefaultSteps),
                      .pick = random(),
                      .size = 2 * correct.resolution.value(),
                      .outcome = &due};
    if (std::ranges::count(correct.checks.at(1).skipped_steps, plant.step) > 0) continue;
    ++planted;
    const auto make = [&](const TrainingConfig& config) -> std::unique_ptr<Training> {
      // The resolution of a mode that lowers the precision is about errors that float64 does not show.
      if (config.storage == Precision::Float64 && chosen.config.arithmetic > chosen.config.storage)
        return chosen.candidate(config);
      return std::make_unique<Planted>(chosen.candidate(config), plant);
    };
    const CaseResult result = check_live({.config = chosen.config, .make_candidate = make, .steps = plant.step + 1});
    EXPECT_EQ(outcome_of(result), due);
  }
}

std::string name_of_mode(const testing::TestParamInfo<std::string>& mode) {
  return std::regex_replace(mode.param, std::regex("-"), "_");
}

INSTANTIATE_TEST_SUITE_P(Modes, Resolution, testing::ValuesIn(modes(/*slow=*/false)), name_of_mode);
INSTANTIATE_TEST_SUITE_P(SlowModes, Resolution, testing::ValuesIn(modes(/*slow=*/true)), name_of_mode);

}  // namespace
}  // namespace lockstep
