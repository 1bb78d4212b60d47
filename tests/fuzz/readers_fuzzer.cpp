// Takes its input as a history, as a result, and as the header and the files of a trace.

#include <unistd.h>

#include <fstream>

#include "harness/core/page/page.hpp"
#include "harness/core/sources/compare.hpp"

namespace fs = std::filesystem;

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const fs::path kFolder = fs::current_path() / ("trace-" + std::to_string(getpid()));
  constexpr std::string_view kBetweenFiles = "\n--next--\n";
  fs::create_directories(kFolder);
  std::string_view rest(reinterpret_cast<const char*>(data), size);
  try {
    lockstep::as_html({.trends = lockstep::find_trends(lockstep::parse_history(rest, ""))});
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): a refusal is the right answer
  }
  try {
    lockstep::Contents().add_result(rest, "");
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): likewise
  }
  for (const char* name : {"trace.json", "initial.safetensors", "step-000000.safetensors", "step-000001.safetensors"}) {
    const std::string_view content = rest.substr(0, rest.find(kBetweenFiles));
    std::ofstream(kFolder / name, std::ios::binary) << content;
    rest.remove_prefix(std::min(rest.size(), content.size() + kBetweenFiles.size()));
  }
  try {
    lockstep::compare_traces(kFolder, kFolder);
    lockstep::compare_traces("fixture", kFolder);
    lockstep::compare_traces(kFolder, "fixture");
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): a refusal is the right answer
  }
  return 0;
}
