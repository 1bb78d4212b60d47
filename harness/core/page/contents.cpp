#include "harness/core/page/contents.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>

#include "harness/core/page/page.hpp"
#include "harness/core/page/summary.hpp"
#include "harness/core/report/json.hpp"
#include "harness/core/trace/json_text.hpp"

namespace lockstep {

void Contents::add_result(std::string_view text, const std::string& source) {
  Contents own;
  try {
    const nlohmann::json result = parse_object(text);
    if (const int version = result.at("version"); version > kResultVersion) {
      throw std::runtime_error(
          fmt::format("it has version {}, and this lockstep reads up to {}; upgrade it", version, kResultVersion));
    }
    own.cases = result.at("cases").get<std::vector<nlohmann::json>>();
    own.environments.push_back(result.value("environment", nlohmann::json::object()));
    // Whatever field is amiss shows here, where the file is still known.
    as_html(own);
    as_markdown(own);
  } catch (const std::exception& error) {
    throw std::runtime_error(
        fmt::format("{} is no result of check, selftest, bench, compare or upgrade: {}", source, error.what()));
  }
  std::ranges::move(own.cases, std::back_inserter(cases));
  environments.push_back(own.environments.front());
}

std::string title_of(const nlohmann::json& one) {
  const std::string name = one.at("name");
  return one.contains("fault") ? name + " with " + one["fault"].get<std::string>() : name;
}

bool is_untroubled(const nlohmann::json& one) {
  const std::string verdict = one.at("verdict");
  if (verdict == "skipped") return true;
  return one.contains("expected") ? one["expected"].at("met").get<bool>()
                                  : verdict == "identical" || verdict == "equivalent";
}

std::string tally_of(const Contents& contents) {
  std::map<std::string, int> counts;
  for (const nlohmann::json& one : contents.cases) {
    const bool meant = one.at("verdict") == "diverged" && is_untroubled(one);
    ++counts[meant ? "diverged as expected" : one["verdict"].get<std::string>()];
  }
  std::vector<std::string> parts;
  for (const auto& [verdict, count] : counts) parts.push_back(fmt::format("{} {}", count, verdict));
  if (!contents.trends.empty()) {
    parts.push_back(fmt::format("{} of {} series with a recent slowdown",
                                std::ranges::count_if(contents.trends, &Trend::alarms), contents.trends.size()));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace lockstep
