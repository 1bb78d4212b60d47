#include "harness/core/rules/layer_rules.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <random>

#include "harness/core/rules/rounded_updates.hpp"
#include "tests/records.hpp"

namespace lockstep {
namespace {

constexpr std::size_t kRows = 40;
constexpr std::size_t kColumns = 50;

/// One dense layer in bfloat16, whose two sides round independently.
class OneLayer {
 public:
  using Change = std::function<double(std::size_t row, double value)>;

  explicit OneLayer(const char* calls = "tanh", int unshared = 0) : calls_(calls), unshared_(unshared) {}

  /// Judges one more step, with this change to the gradient of the layer's output.
  const LayerJudge& step(const Change& change) {
    Record truth{{fmt::format("cut/{}@called", calls_), array({1})}};
    Record own;
    Record candidate;
    for (int cut = 0; cut < unshared_; ++cut) truth.set(fmt::format("cut/fused-{}/matmul/0/in@order", cut), array({0}));
    truth.set("cut/fc.weight/matmul/0/out.grad@order", array({1}));
    for (const std::string key : {"cut/fc.weight/matmul/0/out.grad@0", "grad/fc.weight"}) {
      std::array<Values, 3> sides;
      for (std::size_t i = 0; i < kRows * kColumns; ++i) {
        const double value = normal_(random_);
        sides[0].push_back(value);
        sides[1].push_back(rounded(value));
        sides[2].push_back(rounded(key.starts_with("cut") ? change(i / kColumns, value) : value));
      }
      for (std::size_t side = 0; Record* record : {&truth, &own, &candidate}) {
        Array values = in_float32(sides.at(side++));
        values.shape = {kRows, kColumns};
        record->set(key, values);
      }
    }
    judge_.step(steps_++, compare_layers({truth, own, candidate}, Precision::BFloat16, {}));
    return judge_;
  }

 private:
  double rounded(double value) { return value * (1 + (0.002 * normal_(random_))); }

  const char* calls_;
  int unshared_;
  std::mt19937_64 random_{1};  // NOLINT(bugprone-random-generator-seed): the test must repeat
  std::normal_distribution<double> normal_;
  LayerJudge judge_{Precision::BFloat16};
  std::int64_t steps_ = 0;
};

OneLayer::Change times(double factor) {
  return [=](std::size_t, double value) { return factor * value; };
}

OneLayer::Change without_row(std::size_t lost) {
  return [=](std::size_t row, double value) { return row == lost ? 0 : value; };
}

TEST(LayerRules, RoundingAndOneRoundedConstantPass) {
  OneLayer layer;
  for (int step = 0; step < 200; ++step) ASSERT_FALSE(layer.step(times(step % 2 == 0 ? 1 : 1.003)).done()) << step;
}

TEST(LayerRules, ABiasBelowTheAllowanceIsFoundWithItsFactor) {
  const Finding finding = OneLayer().step(times(1.005)).judgement().finding.value();
  EXPECT_NEAR(finding.factor.value(), 1.005, 5e-4);
  EXPECT_LT(finding.location.value().first.error, finding.location->first.allowance);
}

TEST(LayerRules, AWrongGradientAfterTheLastLayerPointsToTheLoss) {
  const std::string advice = OneLayer().step(times(1.1)).judgement().finding.value().advice;
  EXPECT_NE(advice.find("includes the loss"), std::string::npos) << advice;
}

TEST(LayerRules, TheCandidatesErrorDoesNotChangeItsAllowance) {
  const auto allowance = [](double factor) {
    return OneLayer().step(times(factor)).judgement().finding.value().location.value().first.allowance;
  };
  EXPECT_EQ(allowance(1.02), allowance(50));
}

TEST(LayerRules, OneWrongRowDivergesInASmoothModel) {
  const Location found = OneLayer().step(without_row(7)).judgement().finding.value().location.value();
  EXPECT_EQ(found.worst.index.at(0), 7);
  EXPECT_EQ(found.worst.value, 0);
}

TEST(LayerRules, AfterADecisionOneWrongRowDivergesOnlyIfItRecurs) {
  OneLayer chance("relu");
  for (std::size_t row = 0; row < 10; ++row) EXPECT_FALSE(chance.step(without_row(row)).done());
  OneLayer defect("relu");
  for (int step = 0; step < 3; ++step) EXPECT_EQ(defect.step(without_row(7)).done(), step == 2);
}

TEST(LayerRules, SeveralWrongRowsRecurWhicheverIsTheWorst) {
  OneLayer defect("relu");
  const auto without_tails = [](std::size_t row, double value) { return row % 10 == 9 ? 0 : value; };
  for (int step = 0; step < 2; ++step)
    EXPECT_EQ(defect.step(without_tails).judgement().omissions.at(0).kind, Omission::Difference);
  EXPECT_TRUE(defect.step(without_tails).done());
}

TEST(LayerRules, FarFromASharedCutOnlyASmoothModelIsJudged) {
  EXPECT_TRUE(OneLayer("softmax", 4).step(times(1.1)).done());
  const Judgement decides = OneLayer("max_pool2d", 4).step(times(2)).judgement();
  EXPECT_EQ(decides.unjudged, std::vector<std::string>{"cut/fc.weight/matmul/0/out.grad"});
  EXPECT_EQ(decides.omissions.back().kind, Omission::Cuts);
  EXPECT_TRUE(decides.open.contains(decides.unjudged.at(0)));
}

/// Weights of 1 that should move by a tenth of bfloat16's spacing. So many in a hundred of the candidate's move by one.
RoundedUpdates rounded_at_random(int share) {
  constexpr std::size_t kWeights = 100'000;
  const double spacing = eps(Precision::BFloat16);
  Values stored(kWeights, 1);
  for (std::size_t i = 0; i < kWeights; ++i) stored[i] += std::cmp_less(i % 100, share) ? spacing : 0;
  Array candidate = in_float32(stored);
  candidate.widened_from = Precision::BFloat16;
  return judge_rounded_updates(
      {{"param/w", in_float32(Values(kWeights, 1))}},
      {{{"param/w", array(Values(kWeights, 1 + (spacing / 10)))}}, {}, {{"param/w", candidate}}});
}

TEST(RoundedUpdates, StochasticRoundingPassesAndAnUpdateThatRoundsAwayDoesNot) {
  EXPECT_FALSE(rounded_at_random(10).finding);
  EXPECT_EQ(rounded_at_random(0).finding.value().cause, Cause::NoUpdate);
  EXPECT_NEAR(rounded_at_random(5).lost, 0.5, 1e-6);
}

}  // namespace
}  // namespace lockstep
