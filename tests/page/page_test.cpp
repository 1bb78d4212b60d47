#include "harness/core/page/page.hpp"

#include <gtest/gtest.h>

#include "harness/core/page/summary.hpp"
#include "harness/core/report/json.hpp"
#include "harness/core/system/files.hpp"
#include "tests/paths.hpp"
#include "tests/scratch_folder.hpp"

namespace lockstep {
namespace {

std::string refusal_of(const std::string& text) {
  try {
    Contents().add_result(text, "r.json");
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "nothing";
}

TEST(Page, ResultsOfVersionOneOpenWhole) {
  Contents contents;
  for (const char* name : {"bench", "check", "compare"}) {
    contents.add_result(
        read_file(std::string(kSourceFolder) + "/tests/fixtures/results-v1/" + name + ".json", kLargestResult), name);
  }
  EXPECT_EQ(tally_of(contents), "2 diverged, 1 equivalent, 1 skipped");
  const std::string page = as_html(contents);
  for (const char* part : {"<b>gradient-scale</b> at step 0", "<b>missing-gradient</b>", "class=\"parts first\"",
                           "ensemble/vmap --members 2</th>", "class=whisker", "free runs: too-few-seeds"}) {
    EXPECT_SAYS(page, part);
  }
  EXPECT_SAYS(as_markdown(contents),
              "- `ensemble/vmap with members-averaged`: diverged at step 0 in `loss`: `gradient-scale`");
}

TEST(Page, ThePinnedFieldsAreEnoughAndAnythingElseIsNamed) {
  EXPECT_EQ(
      refusal_of(
          R"({"version": 1, "cases": [{"name": "a/b", "verdict": "diverged", "first": {"step": 0, "tensor": "loss"},
                           "cause": {"id": "unknown"}, "speed": {"samples_per_second": "inf", "speedup": 2}}]})"),
      "nothing");
  EXPECT_SAYS(refusal_of(R"({"version": 2, "cases": []})"), "it has version 2");
  EXPECT_SAYS(refusal_of(R"({"version": 1, "cases": [{"name": "a"}]})"), "r.json is no result");
  EXPECT_SAYS(refusal_of("{"), "it is not JSON");
}

TEST(Page, NamesStayText) {
  const std::string name = "<img src=x>\"`|\n# [a](b)";
  const Finding finding{
      .tensor = name,
      .phase = name,
      .evidence = {name},
      .advice = name,
      .map = {.steps = {0}, .tensors = {{.key = name, .cells = {HeatMap::Cell()}}}},
      .location = Location{.layer = name, .first = {.key = name}, .depths = {{.key = name, .error = 1}}}};
  Contents contents{.trends = find_trends({.series = {{.name = name, .machine = name, .runs = {{.rate = 1}}}}})};
  contents.add_result(as_json(Result{.environment = {{"machine", name}},
                                     .cases = {{.name = name,
                                                .verdict = Verdict::Diverged,
                                                .finding = finding,
                                                .reason = name,
                                                .replay = name,
                                                .notes = {name},
                                                .speed = Speed{.series = name}}}}),
                      "");
  EXPECT_EQ(as_html(contents).find("<img"), std::string::npos);
  EXPECT_SAYS(as_html(contents), "&#60;img src=x&#62;&#34;");
  EXPECT_SAYS(as_markdown(contents), "- `<img src=x>\"'\u2502 # [a](b)`: diverged");
}

TEST(HeatMap, OfManyTensorsAndStepsKeepsTheFirstTensorAndTheLastSteps) {
  HeatMapper mapper;
  for (std::int64_t step = 0; step < 50; ++step) {
    Comparisons rows;
    for (int i = 0; i < 1000; ++i) rows.push_back({.key = "grad/" + std::to_string(i), .kind = Kind::Gradient});
    rows[777].standing = step == 49 ? Standing::OnlyInReference : Standing::Agrees;
    mapper.add(step, rows);
  }
  const HeatMap map = mapper.map("grad/777");
  EXPECT_EQ(map.steps.front(), 38);
  EXPECT_LE(map.tensors.size(), HeatMapper::kMostTensors);
  EXPECT_EQ(map.tensors.size() + map.left_out, 1000);
  const auto first = std::ranges::find(map.tensors, "grad/777", &HeatMap::Tensor::key);
  ASSERT_NE(first, map.tensors.end());
  EXPECT_TRUE(first->cells.back()->parts);
  EXPECT_FALSE(first->cells.front()->parts);
}

}  // namespace
}  // namespace lockstep
