#include "harness/core/report/result.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "harness/core/system/wording.hpp"

namespace lockstep {

std::vector<std::string> told(const std::vector<Unjudged>& entries) {
  std::vector<std::string> groups;
  std::map<std::string, std::vector<std::string>> names;
  for (const Unjudged& entry : entries) {
    const std::string group = fmt::format("{}\n{}", name_of(entry.kind), entry.why);
    if (!names.contains(group)) groups.push_back(group);
    names[group].push_back(entry.what);
  }
  std::vector<std::string> lines;
  for (const std::string& group : groups) {
    const std::size_t end = group.find('\n');
    lines.push_back(fmt::format("[{}] {}: {}{}", group.substr(0, end), first_few(names[group]), group.substr(end + 1),
                                group.ends_with('.') ? "" : "."));
  }
  return lines;
}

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
