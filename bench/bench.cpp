#include "bench/bench.hpp"

#include "bench/throughput.hpp"
#include "harness/torch/run/check.hpp"

namespace lockstep {
namespace {

/// Checks cases of one scenario, and times those that pass.
std::vector<CaseResult> check_and_time(const std::vector<Case>& cases, const Progress& progress) {
  std::vector<CaseResult> results;
  std::vector<const Case*> passed;
  for (const Case& chosen : cases) {
    results.push_back(check_case(chosen, progress));
    if (passes(results.back().verdict)) passed.push_back(&chosen);
  }
  if (passed.empty()) return results;
  const auto result_of = [&](const Case* chosen) -> CaseResult& { return results[chosen - cases.data()]; };
  try {
    const std::vector<Speed> speeds = measure_throughput(passed, progress);
    for (std::size_t i = 0; i < passed.size(); ++i) result_of(passed[i]).speed = speeds[i];
  } catch (const std::exception& error) {
    for (const Case* chosen : passed)
      withdraw(result_of(chosen), Verdict::Error, "The check passed, but timing failed: " + message_of(error));
  }
  return results;
}

/// Cases that share a reference.
Named<std::vector<Case>> by_reference(const std::vector<Case>& cases) {
  Named<std::vector<Case>> groups;
  for (const Case& chosen : cases) {
    const std::string key = chosen.scenario() + " on " + chosen.config.device.str();
    const std::vector<Case>* earlier = groups.find(key);
    std::vector<Case> group = earlier != nullptr ? *earlier : std::vector<Case>();
    group.push_back(chosen);
    groups.set(key, group);
  }
  return groups;
}

/// For each further number, the cases that it applies to.
std::vector<std::vector<Case>> scaled(const std::vector<Case>& cases, const Scaling& scaling) {
  std::vector<std::vector<Case>> points;
  const auto add = [&](std::optional<std::int64_t> Options::* setting, std::int64_t count, const auto& applies) {
    points.emplace_back();
    for (const Case& chosen : cases) {
      if (chosen.skip_reason() || !applies(chosen)) continue;
      Options options = chosen.options;
      options.*setting = count;
      Case point = Case::make(chosen.name, options);
      if (point.why_mesh_is_unfit()) continue;
      point.validate();
      points.back().push_back(std::move(point));
    }
  };
  for (const std::int64_t count : scaling.members)
    add(&Options::members, count, [](const Case& one) { return one.config.ensemble; });
  for (const std::int64_t count : scaling.replicas) add(&Options::replicas, count, std::mem_fn(&Case::has_replicas));
  return points;
}

void add_point(std::vector<Case> point, std::vector<CaseResult>& results, const Progress& progress) {
  const auto result_of = [&](const Case& chosen) -> CaseResult& {
    return *std::ranges::find(results, chosen.name, &CaseResult::name);
  };
  std::erase_if(point, [&](const Case& chosen) {
    CaseResult& result = result_of(chosen);
    const bool timed = result.speed && result.speed->series == chosen.series();
    if (timed) result.scaling.push_back(*result.speed);
    return timed || !result.speed;
  });
  const std::vector<CaseResult> found = check_and_time(point, progress);
  for (std::size_t i = 0; i < point.size(); ++i) {
    CaseResult& result = result_of(point[i]);
    if (found[i].speed) {
      result.scaling.push_back(*found[i].speed);
    } else if (found[i].verdict == Verdict::Skipped) {
      result.notes.push_back(point[i].series() + " was not timed: " + found[i].reason + ".");
    } else {
      result = found[i];
      result.notes.push_back("This is " + point[i].series() + ". With the settings that were given, it passed.");
    }
  }
}

}  // namespace

void bench_cases(const std::vector<Case>& cases, const Scaling& scaling, const Progress& progress,
                 const std::function<void(CaseResult)>& add) {
  std::ranges::for_each(cases, refuse_simulated);
  scaled(cases, scaling);
  for (const auto& [reference, group] : by_reference(cases)) {
    std::vector<CaseResult> results = check_and_time(group, progress);
    for (const std::vector<Case>& point : scaled(group, scaling)) add_point(point, results, progress);
    std::ranges::for_each(results, add);
  }
}

}  // namespace lockstep
