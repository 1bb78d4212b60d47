#include "harness/core/engine/waivers.hpp"

#include <fmt/format.h>

#include "harness/core/system/shell.hpp"

namespace lockstep {

std::vector<UserTolerance> tolerances_for(const std::string& name, const Options& options) {
  std::vector<UserTolerance> tolerances;
  for (const Tolerance& given : options.tolerances) {
    if (selects(given.cases, name)) tolerances.push_back({.keys = given.keys, .gap = given.gap});
  }
  return tolerances;
}

void note_waivers(const Options& options, CaseResult& result) {
  for (const Tolerance& given : options.tolerances) {
    if (!selects(given.cases, result.name)) continue;
    result.unjudged.push_back({Omission::Tolerance, given.keys,
                               fmt::format("--tolerance allows a relative error of {}: {}", given.gap, given.reason)});
  }
  for (const Waiver& known : options.known_failures) {
    if (!selects(known.cases, result.name)) continue;
    result.expectation = {
        .what = "a known failure: " + known.reason, .met = result.verdict == Verdict::Diverged, .known_failure = true};
  }
}

}  // namespace lockstep
