#include "harness/core/system/machine.hpp"

#include <fmt/chrono.h>

#include <ctime>
#include <fstream>
#include <thread>

namespace lockstep {
namespace {

/// A virtual machine may give one name to every generation, so the numbers are added.
std::string processor() {
  Named<std::string> facts;
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line) && !line.empty();) {
    if (const std::size_t colon = line.find(": "); colon != std::string::npos)
      facts.set(line.substr(0, line.find('\t')), line.substr(colon + 2));
  }
  const auto fact = [&](const char* on_x86, const char* on_arm) {
    const std::string* found = facts.find(facts.find(on_x86) != nullptr ? on_x86 : on_arm);
    return found != nullptr ? *found : "unknown";
  };
  return fmt::format("{} (family {} model {})", fact("model name", "CPU implementer"),
                     fact("cpu family", "CPU architecture"), fact("model", "CPU part"));
}

}  // namespace

Named<std::string> describe_machine() {
  return {{"machine", fmt::format("{}, {} cores", processor(), std::thread::hardware_concurrency())},
          {"time", fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr)))}};
}

}  // namespace lockstep
