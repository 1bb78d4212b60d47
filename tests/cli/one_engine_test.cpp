// Each fault and harmless change gets one answer, whether the candidate is live or stored.

#include <regex>

#include "tests/cli/program.hpp"

namespace lockstep {
namespace {

struct Planted {
  std::string name;
  std::string in_case;
  bool harmless;
};

/// The slow cases have convolutions, 16 bits, or ranks and a model that is not tiny.
std::vector<Planted> planted_in(bool slow) {
  const nlohmann::json listing = nlohmann::json::parse(run("list --json -").out);
  std::vector<Planted> all;
  for (const char* list : {"faults", "harmless"}) {
    for (const nlohmann::json& entry : listing[list]) {
      const std::string in_case = entry["case"];
      const bool is_slow = std::regex_search(in_case, std::regex("^(vgg|resnet|flow)|amp-")) ||
                           (entry["needs"]["ranks"] == true && !in_case.starts_with("ensemble"));
      if (is_slow == slow) all.push_back({entry["name"], in_case, list == std::string("harmless")});
    }
  }
  return all;
}

nlohmann::json answer_in(const nlohmann::json& result) {
  if (result["verdict"] != "diverged") return {{"verdict", result["verdict"]}, {"reason", result.value("reason", "")}};
  // Of the tensors that diverge together, a trace may list another first.
  const std::string tensor = result["first"]["tensor"];
  return {{"step", result["first"]["step"]},
          {"kind", tensor.substr(0, tensor.find('/'))},
          {"cause", result["cause"]["id"]}};
}

class OneEngine : public testing::TestWithParam<Planted> {};

TEST_P(OneEngine, AnswersTheSameLiveAndThroughAStoredLeader) {
  const Planted& planted = GetParam();
  const std::string flags = planted.in_case + " --fault " + planted.name;
  const nlohmann::json live = Shell("TMPDIR=$PWD ./lockstep check " + flags + " --json -").wait().first_case();
  if (live["verdict"] == "skipped") GTEST_SKIP() << live["reason"];

  const std::string reference = planted.in_case.substr(0, planted.in_case.find('/')) + "/reference";
  const Exited stored =
      Shell("export TMPDIR=$PWD && ./lockstep record " + flags + " --all-runs --out fast >&2 && ./lockstep record " +
            reference + " --follow fast --out plain >&2 && exec '" + kCoreProgram + "' compare plain fast --json -")
          .wait();
  ASSERT_EQ(stored.status, planted.harmless ? 0 : 1) << stored.out << stored.err;
  EXPECT_EQ(answer_in(stored.first_case()), answer_in(live));
}

std::string name_of(const testing::TestParamInfo<Planted>& planted) {
  return std::regex_replace(planted.param.name, std::regex("\\W+"), "_");
}

INSTANTIATE_TEST_SUITE_P(Planted, OneEngine, testing::ValuesIn(planted_in(/*slow=*/false)), name_of);
INSTANTIATE_TEST_SUITE_P(Slow, OneEngine, testing::ValuesIn(planted_in(/*slow=*/true)), name_of);

}  // namespace
}  // namespace lockstep
