// The rules for stored traces without probes, on a training that is small enough to work out by hand.

#include <gtest/gtest.h>

#include <cmath>

#include "harness/core/sources/compare.hpp"
#include "harness/core/trace/writer.hpp"
#include "tests/records.hpp"
#include "tests/scratch_folder.hpp"

namespace lockstep {
namespace {

using Tensors = Named<Values>;
using Change = std::function<void(std::int64_t step, Tensors&)>;

/// Four steps of SGD with momentum on a linear model, with a running mean and an EMA.
struct Toy {
  bool narrow = false;
  double rate = 0.1;
  Change forward = [](std::int64_t, Tensors&) {};  ///< before the update
  Change after = [](std::int64_t, Tensors&) {};
  std::set<std::string> declares;
  std::int64_t steps = 4;
  bool closed = true;

  void write(const std::filesystem::path& folder) const {
    TraceWriter trace(folder, /*overwrite=*/false);
    trace.header.declares = declares;
    trace.header.asked = 4;
    trace.header.setup.own_loop = true;
    const Values start{1, -2, 3, 0.5, -1.5, 2.5};
    Tensors now{{"param/w", start},
                {"buffer/running_mean", Values(6)},
                {"optim/w/momentum_buffer", Values(6)},
                {"ema/w", start}};
    trace.add({.taken = now.map(narrow ? in_float32 : array)});
    for (std::int64_t step = 0; step < steps; ++step) {
      Values x;
      Values y;
      Values gradient;
      double loss = 0;
      for (std::size_t i = 0; i < 6; ++i) {
        x.push_back(std::cos(static_cast<double>(step + (2 * i))) + 1.5);
        y.push_back(x[i] * now["param/w"][i] / 4);
        gradient.push_back(x[i] * y[i]);
        loss += 2 * y[i] * y[i];
      }
      now.merge({{"input/x", x}, {"output/y", y}, {"loss", {loss}}, {"grad/w", gradient}, {"lr", {rate}}});
      forward(step, now);
      update(now);
      after(step, now);
      trace.add({.taken = now.map(narrow ? in_float32 : array)});
    }
    if (closed) trace.close();
  }

  static void update(Tensors& now) {
    Tensors next = now;
    for (std::size_t i = 0; i < 6; ++i) {
      const auto move = [&](const char* key, double kept, double added) {
        Values values = next[key];
        values[i] = (kept * values[i]) + added;
        next.set(key, values);
        return values[i];
      };
      const double momentum = move("optim/w/momentum_buffer", 0.5, now["grad/w"][i]);
      move("ema/w", 0.75, 0.25 * move("param/w", 1, -now["lr"][0] * momentum));
      move("buffer/running_mean", 0.9, 0.1 * now["input/x"][i]);
    }
    now = next;
  }
};

/// From this step on, multiplies the tensor's first elements.
Change scale(const std::string& key, std::int64_t from, double factor, std::size_t elements = 6) {
  return [=](std::int64_t step, Tensors& now) {
    Values values = now[key];
    for (std::size_t i = 0; step >= from && i < std::min(elements, values.size()); ++i) values[i] *= factor;
    now.set(key, values);
  };
}

CaseResult judged(const Toy& reference, const Toy& candidate) {
  const ScratchFolder folder;
  reference.write(folder.path() / "a");
  candidate.write(folder.path() / "b");
  return compare_traces(folder.path() / "a", folder.path() / "b");
}

std::string answer_for(const Toy& candidate) {
  const CaseResult result = judged({.narrow = candidate.narrow, .rate = candidate.rate}, candidate);
  if (!result.finding) return std::string(name_of(result.verdict));
  return fmt::format("{} at step {} in {}", id_of(result.finding->cause), result.finding->step, result.finding->tensor);
}

TEST(DriftRules, RoundingPassesAndTheSameBitsAreIdentical) {
  EXPECT_EQ(answer_for({}), "identical");
  EXPECT_EQ(answer_for({.forward = scale("grad/w", 0, 1 + 4e-16, 3)}), "equivalent");
  EXPECT_EQ(answer_for({.narrow = true, .forward = scale("grad/w", 0, 1 + 2e-7, 3)}), "equivalent");
}

TEST(DriftRules, TheRateOfSeveralGroupsIsTheirs) {
  const Change two_groups = [](std::int64_t, Tensors& now) { now.set("lr", {now["lr"][0], now["lr"][0]}); };
  const Finding finding = judged({.forward = two_groups}, {.rate = 0.2, .forward = two_groups}).finding.value();
  EXPECT_EQ(std::ranges::count_if(
                finding.evidence,
                [](const std::string& line) { return line.starts_with("The learning rate is 0.2, and 0.1 in"); }),
            1);
}

TEST(DriftRules, EachKindOfTensorHasItsCause) {
  EXPECT_EQ(answer_for({.forward = scale("input/x", 1, 1 + 1e-12)}), "inputs-differ at step 1 in input/x");
  EXPECT_EQ(answer_for({.forward = scale("output/y", 2, 1.001, 1)}), "forward-differs at step 2 in output/y");
  EXPECT_EQ(answer_for({.forward = scale("grad/w", 2, 1.001, 1)}), "gradient-differs at step 2 in grad/w");
  EXPECT_EQ(answer_for({.forward = scale("grad/w", 3, 1.001)}), "gradient-scale at step 3 in grad/w");
  EXPECT_EQ(answer_for({.forward = scale("grad/w", 1, 0)}), "missing-gradient at step 1 in grad/w");
  EXPECT_EQ(answer_for({.forward = scale("grad/w", 1, NAN, 1)}), "non-finite at step 1 in grad/w");
  EXPECT_EQ(answer_for({.forward = scale("lr", 2, 1 + 1e-9)}), "learning-rate at step 2 in lr");
  EXPECT_EQ(answer_for({.after = scale("param/w", 1, 0.999, 2)}), "update-differs at step 1 in param/w");
  EXPECT_EQ(answer_for({.after = scale("buffer/running_mean", 1, 1.01)}),
            "batch-statistics at step 1 in buffer/running_mean");
  EXPECT_EQ(answer_for({.after = scale("ema/w", 2, 1.001)}), "stale-state at step 2 in ema/w");
}

TEST(DriftRules, AnErrorBetweenAgreementAndProofIsUndecided) {
  EXPECT_EQ(answer_for({.forward = scale("output/y", 1, 1 + 1e-9)}), "inconclusive");
  EXPECT_EQ(answer_for({.narrow = true, .forward = scale("output/y", 1, 1.002)}), "inconclusive");
}

TEST(DriftRules, NothingIsProvedOnceFreeRunsHaveParted) {
  EXPECT_EQ(answer_for({.forward = scale("output/y", 1, 1 + 1e-9), .after = scale("param/w", 3, 0.9)}), "inconclusive");
}

TEST(DriftRules, AFactorShowsInFloat32WhereADirectionCouldBeAFlippedDecision) {
  const auto rounded_and = [](const Change& fault) {
    return [=](std::int64_t step, Tensors& now) {
      scale("output/y", 0, 1 + 2e-7, 3)(step, now);
      fault(step, now);
    };
  };
  EXPECT_EQ(answer_for({.narrow = true, .forward = rounded_and(scale("grad/w", 1, 1.002))}),
            "gradient-scale at step 1 in grad/w");
  EXPECT_EQ(answer_for({.narrow = true, .forward = rounded_and(scale("grad/w", 1, 1.02, 1))}), "inconclusive");
}

TEST(DriftRules, NoiseOfItsOwnExcusesAForwardPassButNoLearningRate) {
  const std::set<std::string> noisy{declared::kOwnNoise};
  EXPECT_EQ(answer_for({.forward = scale("output/y", 0, 1.5), .declares = noisy}), "inconclusive");
  EXPECT_EQ(answer_for({.forward = scale("lr", 0, 1.5), .declares = noisy}), "learning-rate at step 0 in lr");
}

TEST(DriftRules, ALossThatWasInferredMayHoldAFactor) {
  EXPECT_EQ(answer_for({.forward = scale("loss", 0, 2), .declares = {declared::kInferredLoss}}), "equivalent");
  EXPECT_EQ(answer_for({.forward = scale("loss", 0, 2)}), "forward-differs at step 0 in loss");
}

TEST(DriftRules, UpdatesThatRoundingCouldHideAreNoPass) {
  EXPECT_EQ(answer_for({.narrow = true, .rate = 1e-7, .forward = scale("grad/w", 0, 1 + 2e-7, 3)}), "inconclusive");
}

TEST(DriftRules, AShortTracePassesOnlyIfItWasClosed) {
  EXPECT_EQ(answer_for({.steps = 2}), "identical");
  EXPECT_EQ(answer_for({.steps = 2, .closed = false}), "inconclusive");
  EXPECT_EQ(judged({.steps = 2, .closed = false}, {}).verdict, Verdict::Inconclusive);
  EXPECT_EQ(answer_for({.forward = scale("lr", 1, 2), .steps = 2, .closed = false}), "learning-rate at step 1 in lr");
}

}  // namespace
}  // namespace lockstep
