#include "harness/core/judge/learning.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace lockstep {
namespace {

class FreeRuns : public testing::Test {
 protected:
  /// From 2 to about `end`.
  std::vector<double> curve(double end) {
    end += noise_(random_);
    std::vector<double> losses;
    for (int step = 0; step < 40; ++step) losses.push_back(end + ((2 - end) * std::exp(-step / 4.0)) + noise_(random_));
    return losses;
  }

  Learning judge(const std::vector<double>& candidate_ends, const std::vector<double>& reference_ends) {
    std::vector<Curves> runs;
    for (std::size_t seed = 0; seed < candidate_ends.size(); ++seed) {
      runs.push_back({.candidate = curve(candidate_ends[seed]),
                      .reference = curve(reference_ends[seed]),
                      .control = curve(reference_ends[seed])});
    }
    return judge_learning(runs);
  }

  const std::vector<double> good = std::vector<double>(10, 0.5);

 private:
  std::mt19937 random_{0};  // NOLINT(bugprone-random-generator-seed): the test must repeat
  std::normal_distribution<double> noise_{0, 0.05};
};

TEST_F(FreeRuns, EqualLearnersAreHardlyEverCalledWorse) {
  int same = 0;
  int worse = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    const Learning::Answer answer = judge(good, good).answer;
    same += answer == Learning::Answer::Same ? 1 : 0;
    worse += answer == Learning::Answer::Worse ? 1 : 0;
  }
  EXPECT_GT(same, 980);
  EXPECT_LE(worse, 4);
}

TEST_F(FreeRuns, ASteadyLagIsWorseWithTheExactChance) {
  const Learning result = judge(std::vector<double>(10, 0.9), good);
  EXPECT_EQ(result.answer, Learning::Answer::Worse);
  EXPECT_DOUBLE_EQ(result.p_value, 1.0 / 1024);
  EXPECT_EQ(judge(std::vector<double>(10, NAN), good).candidate.stalls, 10);
  EXPECT_EQ(judge(good, std::vector<double>(10, 0.9)).answer, Learning::Answer::Same);
}

TEST_F(FreeRuns, StallsOnBothSidesBlameTheReference) {
  const Learning result = judge({0.5, 2, 0.5, 0.5, 2, 0.5}, {0.5, 0.5, 2, 0.5, 0.5, 0.5});
  EXPECT_EQ(result.answer, Learning::Answer::UnstableReference);
  EXPECT_EQ(result.candidate.stalls, 2);
  EXPECT_EQ(result.reference.stalls, 1);
  EXPECT_EQ(judge(std::vector<double>(6, 2), std::vector<double>(6, 2)).answer, Learning::Answer::UnstableReference);
}

TEST_F(FreeRuns, FewSeedsOrOneStallSettleNothing) {
  EXPECT_EQ(judge({0.5, 0.5}, {0.5, 0.5}).answer, Learning::Answer::TooFewSeeds);
  std::vector<double> once = good;
  once[3] = 2;
  EXPECT_EQ(judge(once, good).answer, Learning::Answer::TooFewSeeds);
}

}  // namespace
}  // namespace lockstep
