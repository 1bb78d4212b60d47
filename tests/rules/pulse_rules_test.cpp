#include "harness/core/rules/pulse_rules.hpp"

#include <gtest/gtest.h>

#include <random>

namespace lockstep {
namespace {

constexpr std::int64_t kFirst = 5;
constexpr std::int64_t kPulses = 200;

/// Two correct sides. The candidate counts its loss in another way, drifts, and repeats each sample on two ranks.
struct DriftingPair {
  explicit DriftingPair(unsigned seed) {
    std::mt19937 random(seed);
    std::normal_distribution<double> noise;
    for (std::int64_t step = 0; step < kPulses; ++step) {
      const auto time = static_cast<double>(step);
      const Pulses::Samples samples{.sum = 4 * noise(random), .squares = 16 + noise(random), .count = 16};
      for (Pulses* side : {&reference, &candidate}) {
        const double times = side == &candidate ? 2 : 1;
        const double drift = 1 + ((times - 1) * 1e-4 * time * noise(random));
        side->losses.push_back(times * drift * (0.2 + std::exp(-time / 40)));
        side->gradients.push_back(drift);
        side->strides.push_back(drift);
        side->rates.emplace_back(static_cast<std::size_t>(times), 1e-3 * std::pow(0.99, time));
        side->skipped.push_back(false);
        side->repeats.push_back(false);
        side->inputs["input/x"].push_back({times * samples.sum, times * samples.squares, times * samples.count});
      }
    }
  }

  [[nodiscard]] PulseFindings judged() const { return judge_pulses(reference, candidate, kFirst, {}); }

  Pulses reference;
  Pulses candidate;
};

class PulseRulesOnSeeds : public testing::TestWithParam<unsigned> {
 protected:
  DriftingPair pair{GetParam()};
  std::int64_t step = kFirst + (std::int64_t{37} * GetParam() % (kPulses - kFirst - 1));
};

TEST_P(PulseRulesOnSeeds, FindNothingInDrift) {
  const PulseFindings found = pair.judged();
  EXPECT_FALSE(found.finding || found.non_finite || found.parting);
  EXPECT_TRUE(found.jumps.empty() && found.unjudged.empty());
}

TEST_P(PulseRulesOnSeeds, NameTheStepOfAnotherBatchOrRate) {
  pair.candidate.rates[step + 1].back() *= 1.01;
  EXPECT_EQ(pair.judged().finding.value().cause, Cause::LearningRate);
  pair.candidate.inputs["input/x"][step] = pair.candidate.inputs["input/x"][step - 1];
  EXPECT_EQ(pair.judged().finding.value().cause, Cause::InputsDiffer);
  EXPECT_EQ(pair.judged().finding.value().step, step);
}

TEST_P(PulseRulesOnSeeds, DoubtAJumpOfEachSignal) {
  for (const auto signal : {&Pulses::losses, &Pulses::gradients, &Pulses::strides}) {
    DriftingPair spoilt = pair;
    (spoilt.candidate.*signal)[step] *= 5;
    EXPECT_EQ(spoilt.judged().jumps, std::set{step});
  }
}

INSTANTIATE_TEST_SUITE_P(Seeded, PulseRulesOnSeeds, testing::Range(0U, 6U));

TEST(PulseRules, NoticeLossesThatPartSlowly) {
  DriftingPair pair(0);
  for (std::int64_t step = 0; step < kPulses; ++step) pair.candidate.losses[step] += 3e-3 * static_cast<double>(step);
  EXPECT_EQ(pair.judged().parting, 99);
}

TEST(PulseRules, ListInputsThatNeverAgreed) {
  DriftingPair pair(0);
  pair.candidate.inputs = DriftingPair(1).candidate.inputs;
  EXPECT_FALSE(pair.judged().finding);
  EXPECT_EQ(pair.judged().unjudged.at(0).what, "input/x");
}

}  // namespace
}  // namespace lockstep
