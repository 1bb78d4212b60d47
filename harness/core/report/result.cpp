#include "harness/core/report/result.hpp"

#include <algorithm>
#include <set>

namespace lockstep {

Verdict counted(const CaseResult& result) {
  if (!result.expectation || result.verdict == Verdict::Skipped) return result.verdict;
  if (result.expectation->met) return Verdict::Equivalent;
  return passes(result.verdict) ? Verdict::Diverged : result.verdict;
}

Spread Spread::of(std::vector<double> values) {
  std::ranges::sort(values);
  const std::size_t last = values.size() - 1;
  return {.median = (values[last / 2] + values[(last + 1) / 2]) / 2,
          .low = values[last / 4],
          .high = values[last - (last / 4)]};
}

std::vector<Speed> Result::speeds() const {
  Named<Speed> all;
  for (const CaseResult& one : cases) {
    if (!one.speed) continue;
    for (const Speed& point : one.scaling) all.set(point.series, point);
    all.set(one.speed->series, *one.speed);
  }
  return all.values();
}

int exit_status(const Result& result) {
  std::set<Verdict> verdicts;
  for (const CaseResult& one : result.cases) verdicts.insert(counted(one));
  if (verdicts.contains(Verdict::Diverged)) return 1;
  if (verdicts.contains(Verdict::Error) || verdicts.empty()) return kExitError;
  if (verdicts.contains(Verdict::Inconclusive)) return 3;
  return verdicts == std::set{Verdict::Skipped} ? 77 : 0;
}

}  // namespace lockstep
