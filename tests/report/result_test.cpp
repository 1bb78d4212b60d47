#include <gtest/gtest.h>

#include <limits>
#include <nlohmann/json.hpp>

#include "harness/core/report/json.hpp"
#include "harness/core/report/junit.hpp"
#include "tests/scratch_folder.hpp"

namespace lockstep {
namespace {

int status_of(const std::vector<Verdict>& verdicts) {
  Result result;
  for (const Verdict verdict : verdicts) result.cases.push_back({.verdict = verdict});
  return exit_status(result);
}

TEST(ExitStatus, IsTheFirstRowThatApplies) {
  using enum Verdict;
  EXPECT_EQ(status_of({Equivalent, Error, Diverged, Inconclusive}), 1);
  EXPECT_EQ(status_of({Equivalent, Error, Inconclusive}), 2);
  EXPECT_EQ(status_of({}), 2);
  EXPECT_EQ(status_of({Equivalent, Inconclusive, Skipped}), 3);
  EXPECT_EQ(status_of({Skipped, Skipped}), 77);
  EXPECT_EQ(status_of({Identical, Equivalent, Skipped}), 0);
}

TEST(ExitStatus, CountsOnlyUnexpectedVerdicts) {
  const auto status = [](Verdict verdict, bool met) {
    return exit_status({.cases = {{.verdict = verdict, .expectation = Expectation{.met = met}}}});
  };
  EXPECT_EQ(status(Verdict::Diverged, true), 0);
  EXPECT_EQ(status(Verdict::Diverged, false), 1);
  EXPECT_EQ(status(Verdict::Equivalent, false), 1);
  EXPECT_EQ(status(Verdict::Skipped, false), 77);
}

TEST(Json, SpellsNumbersThatAreNotFinite) {
  const Finding finding{.cause = Cause::GradientScale, .factor = -std::numeric_limits<double>::infinity()};
  const auto json =
      nlohmann::json::parse(as_json(Result{.cases = {{.verdict = Verdict::Diverged, .finding = finding}}}));
  EXPECT_EQ(json["cases"][0]["cause"]["factor"], "-inf");
}

TEST(Junit, CountsEachVerdictAndKeepsTextAsText) {
  const std::string xml =
      as_junit({.cases = {{.name = "a", .verdict = Verdict::Diverged, .finding = Finding{}},
                          {.name = "b", .verdict = Verdict::Inconclusive},
                          {.name = "c", .verdict = Verdict::Skipped},
                          {.name = "<d>&\"\x01\xff", .verdict = Verdict::Equivalent, .resolution = 1}}});
  EXPECT_SAYS(xml, R"(tests="4" failures="1" errors="1" skipped="1")");
  EXPECT_SAYS(xml, "name=\"&#60;d&#62;&#38;&#34;?\uFFFD\"");
}

TEST(Spread, IsTheMedianAndQuartiles) {
  const Spread spread = Spread::of({9, 1, 8, 2, 7, 3, 6, 4, 500});
  EXPECT_EQ((std::vector{spread.low, spread.median, spread.high}), (std::vector<double>{3, 6, 8}));
}

}  // namespace
}  // namespace lockstep
