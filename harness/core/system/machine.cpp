#include "harness/core/system/machine.hpp"

#include <fmt/chrono.h>

#include <ctime>
#include <filesystem>
#include <fstream>
#include <optional>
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

/// The number after a word of a file, or its first. Nothing if there is none.
std::optional<std::int64_t> number_in(const std::filesystem::path& file, std::string_view after = "") {
  std::ifstream stream(file);
  for (std::string word; !after.empty() && stream >> word && word != after;) {
  }
  std::int64_t number = 0;
  return stream >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

std::int64_t available_memory() {
  constexpr std::int64_t kPlenty = std::int64_t{1} << 40;
  std::int64_t available = 1024 * number_in("/proc/meminfo", "MemAvailable:").value_or(kPlenty);
  std::ifstream groups("/proc/self/cgroup");
  std::string line;
  while (std::getline(groups, line) && !line.starts_with("0::")) {
  }
  std::filesystem::path group = "/sys/fs/cgroup";
  for (const std::filesystem::path& part : std::filesystem::path(line.starts_with("0::") ? line.substr(3) : "/")) {
    group /= part.relative_path();
    if (const std::optional<std::int64_t> most = number_in(group / "memory.max"))
      available = std::min(available, *most - number_in(group / "memory.stat", "anon").value_or(0));
  }
  return available;
}

Named<std::string> describe_machine() {
  return {{"machine", fmt::format("{}, {} cores", processor(), std::thread::hardware_concurrency())},
          {"time", fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr)))}};
}

}  // namespace lockstep
