#include <lockstep/gtest.hpp>

TEST(Regression, SurvivesDdpUnderAutocast) {
  EXPECT_THAT(lockstep::check("regression/ddp+amp-bf16", {"--steps", "3"}), lockstep::Passes());
}

TEST(Regression, SummedGradientsWouldBeCaught) {
  EXPECT_THAT(lockstep::check("regression/data-parallel", {"--fault", "gradients-summed"}),
              lockstep::Diverges("gradient-scale"));
}
