#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <vector>

#include "harness/core/history/trend.hpp"

namespace lockstep {

inline constexpr std::uintmax_t kLargestResult = 200'000'000;

/// What a page or a summary shows. It is made of results as they are stored, so an old one gives the same as a new.
struct Contents {
  std::vector<nlohmann::json> environments;
  std::vector<nlohmann::json> cases;
  std::vector<Trend> trends;

  /// Throws std::runtime_error, naming `source`, if the text is no result.
  void add_result(std::string_view text, const std::string& source);
};

/// The case's name, with any fault.
std::string title_of(const nlohmann::json& one);
/// Whether it passed, was skipped, or failed as it was meant to.
bool is_untroubled(const nlohmann::json& one);
/// As "3 equivalent, 1 diverged".
std::string tally_of(const Contents& contents);

}  // namespace lockstep
