#include "harness/core/trace/trace.hpp"

#include <gtest/gtest.h>

#include <bit>

#include "harness/core/sources/compare.hpp"
#include "harness/core/trace/safetensors.hpp"
#include "tests/paths.hpp"
#include "tests/scratch_folder.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

const fs::path kFixtures = fs::path(kSourceFolder) / "tests/fixtures/traces-v1";

std::string outcome_of(const fs::path& reference, const fs::path& candidate) {
  try {
    const CaseResult result = compare_traces(reference, candidate);
    if (!result.finding) return std::string(name_of(result.verdict));
    return std::string(id_of(result.finding->cause)) + " at step " + std::to_string(result.finding->step);
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

TEST(Traces, OfVersionOneGetTheirAnswers) {
  EXPECT_EQ(outcome_of(kFixtures / "ensemble/loop", kFixtures / "ensemble/vmap"), "identical");
  EXPECT_EQ(outcome_of(kFixtures / "ensemble/loop", kFixtures / "ensemble/vmap-restacked"),
            "missing-gradient at step 0");
  EXPECT_EQ(outcome_of(kFixtures / "flow/one-device", kFixtures / "flow/four-replicas-fixed"), "equivalent");
  EXPECT_EQ(outcome_of(kFixtures / "flow/one-device", kFixtures / "flow/four-replicas"), "missing-gradient at step 0");
  const ScratchFolder copy;
  fs::copy(kFixtures / "recorded", copy.path());
  EXPECT_EQ(outcome_of(kFixtures / "recorded", copy.path()), "identical");
  EXPECT_SAYS(outcome_of(kFixtures / "flow/one-device", kFixtures / "ensemble/loop"), "have nothing in common");
}

TEST(Traces, OfVersionTwoGetTheirAnswers) {
  const fs::path fixtures = kFixtures.parent_path() / "traces-v2";
  EXPECT_EQ(outcome_of(fixtures / "stale/plain", fixtures / "stale/fast"), "stale-state at step 1");
  std::string checks;
  for (const Judgement& check : compare_traces(fixtures / "stale/plain", fixtures / "stale/fast").checks)
    checks += check.check + ", ";
  EXPECT_EQ(checks, "logic, end to end, kernels, repeatability, ");
  EXPECT_EQ(outcome_of(fixtures / "python/plain", fixtures / "python/fast"), "equivalent");
  EXPECT_SAYS(outcome_of(fixtures / "python/plain", fixtures / "stale/fast"), "followed another run");
}

TEST(Traces, OfVersionTwoWithCutsNameTheirLayer) {
  const fs::path fixtures = kFixtures.parent_path() / "cuts-v2";
  const CaseResult result = compare_traces(fixtures / "plain", fixtures / "fast");
  EXPECT_EQ(result.finding.value().cause, Cause::ForwardDiffers);
  EXPECT_EQ(result.finding->location.value().layer, "last");
}

std::string file_with(const std::string& header, const std::string& data) {
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{header.size()});
  return std::string(length.data(), length.size()) + header + data;
}

/// A copy of a trace, with one file replaced, against the original.
std::string outcome_with(const std::string& file, const std::optional<std::string>& content) {
  const ScratchFolder folder;
  fs::copy(kFixtures / "ensemble/vmap", folder.path());
  fs::remove(folder.path() / file);
  if (content) std::ofstream(folder.path() / file, std::ios::binary) << *content;
  return outcome_of(kFixtures / "ensemble/loop", folder.path());
}

TEST(Traces, ABadHeaderIsNamedWithItsCause) {
  const std::string start = R"({"format": "lockstep-trace", "version": 1, )";
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "it is not JSON"},
           {"[]", "it is not a JSON object"},
           {R"({"format": "other"})", "its 'format' is not 'lockstep-trace'"},
           {R"({"format": "lockstep-trace", "version": 3, "steps": 4})", "it has version 3"},
           {start + R"("steps": -1})", "its 'steps' is -1"},
           {start + R"("steps": 1e30})", "its 'steps' is 1e+30"},
           {start + R"("steps": 4, "steps": 3})", "it has 'steps' twice"},
           {start + R"("steps": 4, "order": 7})", "its 'order' is not a list of names"},
           {start + R"("steps": 4, "precision": "half"})", "its 'precision' is 'half'"},
           {start + R"("steps": 4, "x": )" + std::string(100'000, '['), "it nests past the limit of 32"}}) {
    EXPECT_SAYS(outcome_with("trace.json", text), "trace.json: " + cause);
  }
  EXPECT_SAYS(outcome_with("trace.json", start + R"("steps": 0})"), "lists no step");
}

TEST(Traces, AHeaderReadsTheSameHoweverItWasSaved) {
  EXPECT_EQ(outcome_with("trace.json",
                         "\xEF\xBB\xBF{\r\n\t\"format\": \"lockstep-trace\",\r\n\"version\": 1.0, \"steps\": 4, "
                         "\"new\": {}, \"order\": null}\r\n"),
            "identical");
}

TEST(Traces, ABadStepIsNamedWithItsCause) {
  const auto tensor = [](const std::string& name, const std::string& shape, const std::string& offsets) {
    return "\"" + name + R"(": {"dtype": "F32", "shape": )" + shape + R"(, "data_offsets": )" + offsets + "}";
  };
  const std::string eight(8, '\0');
  for (const auto& [content, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "it is cut off"},
           {std::string(20, '\x7f'), "past the limit of 100000000"},
           {file_with("{}", "").substr(0, 9), "it is cut off in its header"},
           {file_with("{" + tensor("loss", "[4]", "[0, 16]") + "}", eight), "it is cut off: its header lists 16 bytes"},
           {file_with("{" + tensor("loss", "[2]", "[0, 8]") + "," + tensor("lr", "[1]", "[4, 8]") + "}", eight),
            "'lr' overlap"},
           {file_with("{" + tensor("loss", "[1]", "[4, 8]") + "}", eight), "leave a hole"},
           {file_with("{" + tensor("loss", "[1]", "[0, 4]") + "," + tensor("loss", "[1]", "[4, 8]") + "}", eight),
            "has 'loss' twice"},
           {file_with("{" + tensor("loss", "[4611686018427387906]", "[0, 8]") + "}", eight), "do not fit its shape"},
           {file_with("{" + tensor("loss", "[-2]", "[0, 8]") + "}", eight), "lacks a valid dtype, shape"}}) {
    const std::string outcome = outcome_with("step-000003.safetensors", content);
    EXPECT_SAYS(outcome, "step-000003.safetensors: ");
    EXPECT_SAYS(outcome, cause);
  }
  EXPECT_SAYS(outcome_with("step-000002.safetensors", std::nullopt), "step-000002.safetensors is missing");
}

TEST(Traces, AnotherShapeIsTheFinding) {
  const std::string header = R"({"param/module.0.fc.weight": {"dtype": "F64", "shape": [1], "data_offsets": [0, 8]}})";
  EXPECT_EQ(outcome_with("initial.safetensors", file_with(header, std::string(8, '\0'))),
            "initial-state-differs at step 0");
}

TEST(Safetensors, EveryTypeReadsAsItsValueAtAnyAlignment) {
  using namespace std::string_literals;
  for (const auto& [dtype, bytes, value] :
       std::vector<std::tuple<std::string, std::string, double>>{{"F64", "\0\0\0\0\0\0\x04\xc0"s, -2.5},
                                                                 {"F32", "\0\0\x20\x40"s, 2.5},
                                                                 {"F16", "\xff\x7b", 65504},
                                                                 {"F16", "\x01\0"s, 0x1p-24},
                                                                 {"F16", "\0\xfc"s, -INFINITY},
                                                                 {"BF16", "\x20\x40", 2.5},
                                                                 {"F8_E4M3", "\x7e", 448},
                                                                 {"F8_E5M2", "\x7b", 57344},
                                                                 {"F8_E4M3FNUZ", "\x7f", 240},
                                                                 {"I8", "\xff", -1},
                                                                 {"U8", "\xff", 255},
                                                                 {"I32", "\xfe\xff\xff\xff", -2},
                                                                 {"BOOL", "\x01", 1}}) {
    for (const char* padding : {"", " ", "  ", "   "}) {
      const std::string file = file_with(R"({"x": {"dtype": ")" + dtype + R"(", "shape": [], "data_offsets": [0, )" +
                                             std::to_string(bytes.size()) + "]}}" + padding,
                                         bytes);
      EXPECT_EQ(parse_safetensors(file, nullptr, [](const std::string&) { return true; })["x"].element(0), value)
          << dtype;
    }
  }
}

TEST(Traces, WrappersLeaveNoMarkOnNames) {
  EXPECT_EQ(unwrapped("optim/_orig_mod.module.submodule.a.module.weight/step"), "optim/submodule.a.weight/step");
}

}  // namespace
}  // namespace lockstep
