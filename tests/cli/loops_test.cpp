// The programs of examples/loops, as sides of diff.
#include <regex>

#include "tests/cli/program.hpp"

namespace lockstep {
namespace {

struct Loop {
  std::string program;
  std::string layer;  ///< at which its planted bug shows
};

class GuardedLoop : public testing::TestWithParam<Loop> {
 protected:
  static std::string command(const std::string& variant) {
    return std::string(kLoopsFolder) + "/" + GetParam().program + " " + variant;
  }
  static Exited diff_with(const std::string& variant) {
    return run("diff '" + command("plain") + "' '" + command(variant) + "' --json -");
  }
};

TEST_P(GuardedLoop, PassesSharplyWhenItIsSpedUp) {
  const Exited outcome = diff_with("fast");
  ASSERT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  // The DCGAN is in bfloat16. PPO's critic has a bias of one element, whose error a single number cannot bound sharply.
  EXPECT_LT(outcome.first_case()["working_resolution"], GetParam().program == "language_model" ? 1e-3 : 0.05);
  EXPECT_GT(outcome.first_case()["speed"]["speedup"], 0);
}

TEST_P(GuardedLoop, HasItsBugNamedWithTheLayer) {
  const Exited outcome = diff_with("broken");
  ASSERT_EQ(outcome.status, 1) << outcome.out << outcome.err;
  EXPECT_EQ(outcome.first_case()["first"]["step"], 0);
  EXPECT_EQ(outcome.first_case()["cause"]["id"], "gradient-differs");
  EXPECT_EQ(outcome.first_case()["first"]["layer"], GetParam().layer);
}

TEST_P(GuardedLoop, TakesAtMostTenLines) {
  std::ifstream source(std::string(kSourceFolder) + "/examples/loops/" + GetParam().program + ".cpp");
  int lines = 0;
  for (std::string line; std::getline(source, line);)
    lines += std::regex_search(line, std::regex("lockstep|recorder")) ? 1 : 0;
  EXPECT_GE(lines, 3);
  EXPECT_LE(lines, 10);
}

std::string program_of(const testing::TestParamInfo<Loop>& loop) { return loop.param.program; }

INSTANTIATE_TEST_SUITE_P(Examples, GuardedLoop, testing::Values(Loop{"language_model", "lstm"}), program_of);
INSTANTIATE_TEST_SUITE_P(SlowExamples, GuardedLoop,
                         testing::Values(Loop{"dcgan", "discriminator.3"}, Loop{"ppo", "hidden"}), program_of);

}  // namespace
}  // namespace lockstep
