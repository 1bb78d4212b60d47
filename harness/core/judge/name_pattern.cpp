#include "harness/core/judge/name_pattern.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <sstream>

namespace lockstep {
namespace {

constexpr std::size_t kMostPatterns = 3;

/// The patterns that match a name, from the widest to the name itself. Indices become `*`.
std::vector<std::string> patterns_of(const std::string& name) {
  std::vector<std::string> patterns;
  std::string prefix;
  std::istringstream parts(name);
  for (std::string part; std::getline(parts, part, '.');) {
    const bool index = part.find_first_not_of("0123456789") == std::string::npos;
    prefix += index ? "*" : part;
    if (!parts.eof()) prefix += ".";
    if (parts.eof() || !index) patterns.push_back(parts.eof() ? prefix : prefix + "*");
  }
  patterns.push_back(name);
  return patterns;
}

}  // namespace

std::string describe_names(const std::vector<std::string>& chosen, const std::vector<std::string>& all) {
  if (chosen.size() == 1) return chosen.front();
  if (chosen.size() == all.size()) return "all of them";

  const std::set<std::string> wanted(chosen.begin(), chosen.end());
  std::set<std::string> too_wide;
  for (const std::string& name : all) {
    if (wanted.contains(name)) continue;
    for (const std::string& pattern : patterns_of(name)) too_wide.insert(pattern);
  }

  std::vector<std::string> shown;
  for (const std::string& name : chosen) {
    const std::vector<std::string> patterns = patterns_of(name);
    const std::string& widest = *std::ranges::find_if(patterns, [&](const auto& p) { return !too_wide.contains(p); });
    if (std::ranges::find(shown, widest) != shown.end()) continue;
    if (shown.size() == kMostPatterns) return fmt::format("{} and others", fmt::join(shown, ", "));
    shown.push_back(widest);
  }
  return fmt::format("{}", fmt::join(shown, ", "));
}

}  // namespace lockstep
