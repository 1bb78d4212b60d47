#include "harness/core/judge/judge.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "harness/core/judge/name_pattern.hpp"
#include "harness/core/rules/probed_rules.hpp"
#include "tests/records.hpp"

namespace lockstep {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Record with(Record record, const Named<Values>& changes) {
  record.merge(changes.map(array));
  return record;
}

Record without(const Record& record, const std::string& key) {
  Record rest;
  for (const auto& [name, value] : record) {
    if (name != key) rest.set(name, value);
  }
  return rest;
}

/// One step of SGD at a rate of 0.5, on two parameters.
class Judging : public testing::Test {
 protected:
  Record before = with({}, {{"param/a", {1, 2}},
                            {"param/b", {3, 4}},
                            {"buffer/first.running_mean", {0, 0}},
                            {"buffer/second.running_mean", {0, 0}},
                            {"buffer/u", {1, 0}},
                            {"optim/a/momentum_buffer", {0, 0}},
                            {"ema/a", {1, 2}}});
  Record reference = with({}, {{"input/x", {5, 6}},
                               {"noise/0", {7, 8}},
                               {"output/y", {0.25, 0.75}},
                               {"loss", {0.5}},
                               {"grad/a", {1, -1}},
                               {"grad/b", {2, 1}},
                               {"grad_norm", {3}},
                               {"lr", {0.5}},
                               {"param/a", {0.5, 2.5}},
                               {"param/b", {2, 3.5}},
                               {"buffer/first.running_mean", {0.1, 0.2}},
                               {"buffer/second.running_mean", {0.3, 0.4}},
                               {"buffer/u", {0.6, 0.8}},
                               {"optim/a/momentum_buffer", {1, -1}},
                               {"ema/a", {0.95, 2.05}}});

  Judgement judge(const Record& candidate, const Record& probe, Formats formats = {}, int steps = 1) {
    Judge judge("test", formats, std::make_shared<ProbedRules>());
    judge.start(before, before);
    for (int step = 0; step < steps; ++step) judge.step(step, {before, reference, candidate, probe});
    return judge.judgement();
  }
  Judgement judge(const Record& candidate) { return judge(candidate, reference); }

  /// As "cause at tensor", or the verdict.
  std::string outcome(const Named<Values>& changes) { return outcome_of(judge(with(reference, changes))); }
  static std::string outcome_of(const Judgement& result) {
    if (!result.finding) return std::string(name_of(result.verdict));
    return std::string(id_of(result.finding->cause)) + " at " + result.finding->tensor;
  }
};

TEST_F(Judging, EqualRunsAreIdenticalAndRoundingIsEquivalent) {
  EXPECT_EQ(outcome({}), "identical");
  EXPECT_EQ(outcome({{"grad/a", {1 + 1e-15, -1}}}), "equivalent");
}

TEST_F(Judging, AGradientThatNoProbeExplainsIsNoProofWhereRoundingReplacesGradients) {
  const auto verdict_with = [&](const Values& probed_b) {
    Judge judge("test", {.storage = Precision::Float32, .arithmetic = Precision::BFloat16},
                std::make_shared<ProbedRules>());
    judge.step(0, {before, reference, with(reference, {{"grad/a", {30, 10}}}), with(reference, {{"grad/b", probed_b}}),
                   /*may_overflow=*/false, /*last_probe=*/true});
    return std::pair{judge.judgement().verdict, judge.judgement().only_open};
  };
  EXPECT_EQ(verdict_with({2.1, 1}), std::pair(Verdict::Diverged, false));
  EXPECT_EQ(verdict_with({-2, 1}), std::pair(Verdict::Inconclusive, true));
}

TEST_F(Judging, EachPhaseHasItsCause) {
  EXPECT_EQ(outcome({{"input/x", {5, std::nextafter(6.0, 7.0)}}}), "inputs-differ at input/x");
  EXPECT_EQ(outcome({{"noise/0", {7, 7}}}), "random-stream at noise/0");
  EXPECT_EQ(outcome({{"output/y", {0.25, 0.7}}}), "forward-differs at output/y");
  EXPECT_EQ(outcome({{"loss", {0.6}}}), "forward-differs at loss");
  EXPECT_EQ(outcome({{"grad/a", {1, 1}}}), "gradient-differs at grad/a");
  EXPECT_EQ(outcome({{"grad/a", {-1, 1}}}), "gradient-differs at grad/a");
  EXPECT_EQ(outcome({{"grad/a", {0, 0}}}), "missing-gradient at grad/a");
  EXPECT_EQ(outcome({{"grad/a", {kInfinity, -1}}}), "non-finite at grad/a");
  EXPECT_EQ(outcome({{"grad_norm", {6}}}), "gradient-scale at grad_norm");
  EXPECT_EQ(outcome({{"lr", {0.5 + 1e-12}}}), "learning-rate at lr");
  EXPECT_EQ(outcome({{"param/b", {3, 4}}}), "no-update at param/b");
  EXPECT_EQ(outcome({{"param/b", {1, 3}}}), "update-scale at param/b");
  EXPECT_EQ(outcome({{"param/b", {2, 3.5 + 1e-10}}}), "update-differs at param/b");
  EXPECT_EQ(outcome({{"buffer/second.running_mean", {0, 0}}}), "batch-statistics at buffer/second.running_mean");
  EXPECT_EQ(outcome({{"buffer/u", {1, 0}}}), "stale-state at buffer/u");
  EXPECT_EQ(outcome({{"optim/a/momentum_buffer", {1, 1}}}), "update-differs at optim/a/momentum_buffer");
  EXPECT_EQ(outcome({{"optim/a/momentum_buffer", {1, kNan}}}), "non-finite at optim/a/momentum_buffer");
  EXPECT_EQ(outcome({{"ema/a", {0.9, 2.1}}}), "stale-state at ema/a");
  EXPECT_EQ(outcome({{"replica/1/param/a", {0.5, 2.5}}}), "identical");
  EXPECT_EQ(outcome({{"replica/1/param/a", {0.5, 2.6}}}), "replicas-differ at replica/1/param/a");
  EXPECT_EQ(outcome({{"output/y", {0.25}}}), "forward-differs at output/y");
}

TEST_F(Judging, TheEarliestPhaseIsTheFindingAndGradientsGoBackwards) {
  EXPECT_EQ(outcome({{"param/a", {9, 9}}, {"output/y", {9, 9}}}), "forward-differs at output/y");
  EXPECT_EQ(outcome({{"grad/a", {1, 1}}, {"grad/b", {1, 2}}}), "gradient-differs at grad/b");
}

TEST_F(Judging, SummedGradientsAreReportedWithTheirFactor) {
  const Judgement result = judge(with(reference, {{"loss", {2}}, {"grad/a", {4, -4}}, {"grad/b", {8, 4}}}));
  ASSERT_EQ(outcome_of(result), "gradient-scale at loss");
  EXPECT_DOUBLE_EQ(*result.finding->factor, 4);
}

TEST_F(Judging, ACosineNearOneIsNoScale) {
  EXPECT_EQ(outcome({{"grad/b", {2.0002, 1}}}), "gradient-differs at grad/b");
  EXPECT_EQ(outcome({{"grad/b", {2 + 2e-9, 1 + 1e-9}}}), "gradient-scale at grad/b");
}

TEST_F(Judging, StatisticsAreBlamedOnlyWhereTheyAreNotAConsequence) {
  EXPECT_EQ(outcome({{"output/y", {9, 9}}, {"buffer/first.running_mean", {9, 9}}}), "batch-statistics at output/y");
  EXPECT_EQ(outcome({{"output/y", {9, 9}}, {"buffer/second.running_mean", {9, 9}}}), "forward-differs at output/y");
}

TEST_F(Judging, ZerosEqualNoGradientWhileTheParameterAgrees) {
  const Record zeros = with(reference, {{"grad/c", {0, 0}}, {"optim/c/momentum_buffer", {0, 0}}});
  EXPECT_EQ(outcome_of(judge(zeros)), "equivalent");
  EXPECT_EQ(outcome({{"grad/c", {0, 1}}}), "missing-gradient at grad/c");
  EXPECT_EQ(outcome_of(judge(without(reference, "grad/a"))), "missing-gradient at grad/a");
}

TEST_F(Judging, TheAllowanceFollowsTheMeasuredNoise) {
  const Record candidate = with(reference, {{"grad/b", {2, 1 + 1e-9}}});
  EXPECT_EQ(judge(candidate).verdict, Verdict::Diverged);
  const Judgement noisy = judge(candidate, with(reference, {{"grad/b", {2, 1 + 1e-11}}}));
  ASSERT_EQ(noisy.verdict, Verdict::Equivalent);
  EXPECT_NEAR(*noisy.resolution, 1e-8 / std::sqrt(5), 1e-11);
}

TEST_F(Judging, TiesLeaveAGradientUnjudgedUnlessTheForwardPassIsBitEqual) {
  const Record tie = with(reference, {{"grad/b", {1, 2}}});
  const Judgement open = judge(with(tie, {{"output/y", {0.25, 0.75 + 2e-16}}}), tie);
  EXPECT_EQ(open.verdict, Verdict::Inconclusive);
  EXPECT_EQ(open.unjudged, std::vector<std::string>{"grad/b"});
  EXPECT_FALSE(open.resolution);
  EXPECT_EQ(outcome_of(judge(tie, tie)), "gradient-differs at grad/b");
}

TEST_F(Judging, InFloat32AMissingGradientMustLast) {
  const Formats narrow{.storage = Precision::Float32, .arithmetic = Precision::Float32};
  const Record candidate = with(without(reference, "grad/a"), {{"output/y", {0.25, 0.7500001}}});
  EXPECT_EQ(judge(candidate, reference, narrow, 1).verdict, Verdict::Inconclusive);
  const Judgement lasting = judge(candidate, reference, narrow, 2);
  ASSERT_EQ(outcome_of(lasting), "missing-gradient at grad/a");
  EXPECT_EQ(lasting.finding->step, 0);
}

TEST_F(Judging, AnOverflowSkipsOnlyWhereItMayAndIsNoPassAlone) {
  const Record overflowed = with(reference, {{"grad/a", {kInfinity, kNan}}, {"grad/b", {7, 7}}});
  Judge judge("test", {}, std::make_shared<ProbedRules>());
  judge.step(0, {before, reference, overflowed, reference, /*may_overflow=*/true});
  EXPECT_EQ(judge.judgement().verdict, Verdict::Inconclusive);
  judge.step(1, {before, reference, reference, reference, /*may_overflow=*/true});
  EXPECT_EQ(judge.judgement().verdict, Verdict::Equivalent);
  EXPECT_EQ(judge.judgement().skipped_steps, std::vector<std::int64_t>{0});
  judge.step(2, {before, reference, overflowed, reference});
  EXPECT_EQ(outcome_of(judge.judgement()), "non-finite at grad/a");
}

TEST_F(Judging, NansOnBothSidesAreNoPass) {
  reference = with(reference, {{"loss", {kNan}}});
  EXPECT_EQ(outcome({}), "inconclusive");
}

TEST_F(Judging, InfinitiesMatchInPlace) {
  reference = with(reference, {{"output/y", {-kInfinity, 1}}});
  EXPECT_EQ(outcome({}), "identical");
  EXPECT_EQ(outcome({{"output/y", {kInfinity, 1}}}), "non-finite at output/y");
}

TEST_F(Judging, AReferenceThatNeverUpdatesIsNoPass) {
  reference = with(reference, {{"param/a", {1, 2}}, {"param/b", {3, 4}}});
  EXPECT_EQ(outcome({}), "inconclusive");
  EXPECT_EQ(Judge("nothing", {}, std::make_shared<ProbedRules>()).judgement().verdict, Verdict::Inconclusive);
}

TEST_F(Judging, StateMustNotChangeBetweenSteps) {
  Judge judge("test", {}, std::make_shared<ProbedRules>());
  judge.enter(3, before, without(before, "optim/a/momentum_buffer"));
  ASSERT_EQ(outcome_of(judge.judgement()), "stale-state at optim/a/momentum_buffer");
  EXPECT_EQ(judge.judgement().finding->step, 3);
}

TEST_F(Judging, InitialStatesAreCompared) {
  Judge judge("test", {}, std::make_shared<ProbedRules>());
  judge.start(before, with(before, {{"param/b", {3, 4 + 1e-9}}}));
  EXPECT_EQ(outcome_of(judge.judgement()), "initial-state-differs at param/b");
}

TEST_F(Judging, ARepetitionMustHaveTheSameBits) {
  EXPECT_FALSE(judge_repetition(0, reference, reference));
  const auto finding = judge_repetition(2, reference, with(reference, {{"loss", {std::nextafter(0.5, 1.0)}}}));
  ASSERT_TRUE(finding);
  EXPECT_EQ(finding->cause, Cause::NotRepeatable);
  EXPECT_EQ(finding->tensor, "loss");
}

TEST(NamePatterns, CoverTheChosenNamesAndNoOthers) {
  const std::vector<std::string> all = {"blocks.0.norm.w", "blocks.0.net.0.w", "blocks.1.net.0.w", "head.w", "head.b"};
  EXPECT_EQ(describe_names({all[1], all[2]}, all), "blocks.*.net.*");
  EXPECT_EQ(describe_names({all[1], all[3]}, all), "blocks.0.net.0.w, head.w");
  EXPECT_EQ(describe_names(all, all), "all of them");
}

}  // namespace
}  // namespace lockstep
