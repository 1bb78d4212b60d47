#include "harness/core/engine/waivers.hpp"

#include <fmt/format.h>

#include "harness/core/system/shell.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {

std::vector<UserTolerance> tolerances_for(const std::string& name, const Options& options) {
  std::vector<UserTolerance> tolerances;
  for (const Tolerance& given : options.tolerances) {
    if (selects(given.cases, name)) tolerances.push_back({.keys = given.keys, .gap = given.gap});
  }
  return tolerances;
}

void limit_resolution(std::optional<double> most, CaseResult& result) {
  if (!most || !passes(result.verdict) || !result.working || result.working->error <= *most) return;
  withdraw(result, Verdict::Inconclusive,
           fmt::format("Nothing diverged, but in {} an error of up to {} could have gone unseen, and --max-resolution "
                       "is {}.",
                       name_of(result.working->precision), as_share(result.working->error), *most));
  result.speed.reset();
  result.scaling.clear();
}

void note_waivers(const Options& options, CaseResult& result) {
  for (const Tolerance& given : options.tolerances) {
    if (!selects(given.cases, result.name)) continue;
    result.notes.push_back(
        fmt::format("--tolerance allows {} a relative error of {}: {}", given.keys, given.gap, given.reason));
  }
  for (const Waiver& known : options.known_failures) {
    if (!selects(known.cases, result.name)) continue;
    result.expectation = {
        .what = "a known failure: " + known.reason, .met = result.verdict == Verdict::Diverged, .known_failure = true};
  }
}

}  // namespace lockstep
