#include "harness/torch/train/thread_count.hpp"
#include "modes/kernel/member_step.hpp"
#include "tests/run/checks.hpp"
#include "tests/scratch_folder.hpp"

namespace lockstep {
namespace {

/// Through a member whose bias is all that it has.
template <class Real>
Real sigmoid_of_minus(Real t) {
  const Real weights[kernel::kRows][1] = {{0}, {0}, {t}};
  const Real x[2] = {};
  Real denominator[1];
  kernel::find_denominators<1, 1>(weights, x, 1, denominator);
  return 1 / denominator[0];
}

template <class Real>
double worst_error_of_sigmoid() {
  double worst = 0;
  for (int hundredths = -8000; hundredths <= 8000; ++hundredths) {
    const auto t = static_cast<Real>(hundredths / 100.0);
    const long double exact = 1 / (1 + std::exp(static_cast<long double>(t)));
    worst = std::max(worst, static_cast<double>(std::abs((sigmoid_of_minus(t) / exact) - 1)));
  }
  return worst / std::numeric_limits<Real>::epsilon();
}

TEST(Kernel, ItsSigmoidIsWithinAFewEpsAndKeepsNan) {
  EXPECT_LT(worst_error_of_sigmoid<float>(), 4);
  EXPECT_LT(worst_error_of_sigmoid<double>(), 4);
  EXPECT_EQ(sigmoid_of_minus(-INFINITY), 1);
  EXPECT_LT(sigmoid_of_minus(INFINITY), 1e-37);
  EXPECT_TRUE(std::isnan(sigmoid_of_minus(NAN)));
}

TEST(Kernel, PassesWithMembersThatFillNoBlockAndOnThreadsThatSplitOne) {
  const ThreadCount threads(3);
  for (const auto& [members, batch] : {std::pair{1, 1}, {33, 7}, {130, 256}}) {
    EXPECT_EQ(outcome_of(check_config(Case::make("ensemble/kernel", {.batch = batch, .members = members}).config)),
              "pass")
        << members;
  }
}

// As a GPU's thread runs it.
TEST(Kernel, GivesOneMemberAloneWhatItGetsInABlock) {
  const auto train = [](const auto& run) {
    const at::Tensor state = at::rand({5, 3, 32}, at::detail::createCPUGenerator(1), at::kDouble);
    const auto part = [&](int index) { return state[index].data_ptr<double>(); };
    const std::array x{0.5, -1.0, 0.25, 0.75};
    run(kernel::Step<double>{part(0), part(1), part(2), part(3), part(4), nullptr, x.data(), 32, 2, 0.5, 0.1, 0.999,
                             0.001, 0.05, 1, 1e-8});
    return at::Tensor(state);
  };
  const at::Tensor in_a_block = train([](const auto& step) {
    kernel::differentiate<32, 4>(step, 0);
    kernel::update(step, 0, 32);
  });
  const at::Tensor alone = train([](const auto& step) {
    for (int member = 0; member < 32; ++member) {
      kernel::differentiate<1, 1>(step, member);
      kernel::update(step, member, member + 1);
    }
  });
  EXPECT_TRUE(alone.allclose(in_a_block, 1e-13, 1e-15));
}

TEST(Kernel, ThatNoLongerMatchesItsScenarioDiverges) {
  TrainingConfig config = Case::make("ensemble/kernel").config;
  std::get<Adam>(config.scenario.recipe.optimizer).weight_decay = 1e-6;
  EXPECT_SAYS(outcome_of(check_config(config)), "update-differs at step 0");
}

}  // namespace
}  // namespace lockstep
