#include "harness/torch/cli/ctest_gpus.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdlib>
#include <regex>
#include <sstream>

#include "harness/core/engine/options.hpp"
#include "harness/torch/distributed/world.hpp"

namespace lockstep {

void take_gpus_from_ctest() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  std::vector<std::string> known;
  std::istringstream list(visible != nullptr ? visible : "");
  for (std::string entry; std::getline(list, entry, ',');) known.push_back(entry);

  std::vector<std::string> given;
  for (int group = 0; group < number_from("CTEST_RESOURCE_GROUP_COUNT").value_or(0); ++group) {
    const char* allocation = std::getenv(fmt::format("CTEST_RESOURCE_GROUP_{}_GPUS", group).c_str());
    std::cmatch id;
    if (allocation == nullptr || !std::regex_search(allocation, id, std::regex(R"(id:(\d+),)"))) continue;
    // ctest's numbers count the GPUs that were visible to it.
    if (visible != nullptr && std::stoul(id[1]) >= known.size()) {
      throw UsageError(fmt::format("ctest gave GPU {}, but CUDA_VISIBLE_DEVICES={} has fewer", id.str(1), visible));
    }
    given.push_back(visible != nullptr ? known[std::stoul(id[1])] : id.str(1));
  }
  if (given.empty()) return;
  setenv("CUDA_VISIBLE_DEVICES", fmt::format("{}", fmt::join(given, ",")).c_str(), /*replace=*/1);
  unsetenv("CTEST_RESOURCE_GROUP_COUNT");  // the ranks inherit the choice, and must not make it again
}

}  // namespace lockstep
