#include "harness/torch/run/selection.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "harness/core/system/shell.hpp"
#include "harness/torch/gpu/gpu.hpp"

namespace lockstep {
namespace {

bool is_glob(const std::string& pattern) { return pattern.find_first_of("*?[") != std::string::npos; }

bool has_scenario(const std::string& name) {
  return registry().scenarios.find(name.substr(0, name.find('/'))) != nullptr;
}

std::vector<std::string> all_pairs() {
  std::vector<std::string> names = registry().combinations;
  std::erase_if(names, [](const std::string& name) { return !has_scenario(name); });
  for (const auto& scenario : registry().scenarios) {
    const std::vector<std::string> usual = scenario.second(Size::Small).defaults.modes;
    for (const auto& mode : registry().modes) {
      if (usual.empty() || mode.second.users_own || std::ranges::count(usual, mode.first) > 0)
        names.push_back(scenario.first + "/" + mode.first);
    }
  }
  std::ranges::sort(names);
  return names;
}

SkipReason why_fault_is_unfit(const Case& chosen) {
  return chosen.fault != nullptr ? chosen.fault->needs(chosen.config) : std::nullopt;
}

/// The case that shows a fault. A program with other scenarios has the first that it fits in the same modes, or none.
std::optional<std::string> showcase_of(const Fault& fault) {
  if (has_scenario(fault.shown_on)) return fault.shown_on;
  if (!fault.shows_wherever_it_fits) return std::nullopt;
  for (const auto& scenario : registry().scenarios) {
    const Case tried =
        Case::make(scenario.first + fault.shown_on.substr(fault.shown_on.find('/')), {.fault = fault.name});
    if (!tried.unfit && !why_fault_is_unfit(tried)) return tried.name;
  }
  return std::nullopt;
}

Listing::Needs needs_of(const Case& chosen) {
  return {.gpu = chosen.unavailable || chosen.config.device.is_cuda(),
          .replicas = chosen.config.replicas > 1,
          .ranks = chosen.config.distributed};
}

Case named_in_full(const std::string& name, const Options& options) {
  Case chosen = Case::make(name, options);
  if (const SkipReason unfit = why_fault_is_unfit(chosen); unfit && !chosen.unfit) {
    const std::optional<std::string> better = showcase_of(*chosen.fault);
    throw UsageError(fmt::format("--fault {} does not fit {}: {}{}", options.fault, name, *unfit,
                                 better ? "; try it on " + *better : ""));
  }
  return chosen;
}

std::vector<Case> expand(const std::string& pattern, const Options& options) {
  const bool bare = pattern.find('/') == std::string::npos;
  if (!is_glob(pattern) && !bare) return {named_in_full(pattern, options)};
  if (!is_glob(pattern)) Case::make(pattern + "/reference", options);  // names the scenarios, if this is none

  std::vector<std::string> names = all_pairs();
  for (const auto& scenario : registry().scenarios) {
    if (pattern.ends_with("/reference")) names.push_back(scenario.first + "/reference");
  }
  std::vector<Case> found;
  for (const std::string& name : names) {
    if (!selects(pattern, name)) continue;
    Case chosen = Case::make(name, options);
    if (!chosen.unfit && !why_fault_is_unfit(chosen) && !chosen.why_mesh_is_unfit()) found.push_back(std::move(chosen));
  }
  if (found.empty()) {
    throw UsageError(fmt::format("'{}' selects no case{}; `lockstep list` shows the cases", pattern,
                                 options.fault.empty() ? "" : " that fits --fault " + options.fault));
  }
  return found;
}

}  // namespace

std::vector<Case> select_cases(const std::vector<std::string>& patterns, const Options& options,
                               References references) {
  Named<Case> selected;
  for (const std::string& pattern : patterns.empty() ? std::vector<std::string>{"*"} : patterns) {
    for (const Case& chosen : expand(pattern, options)) {
      if (chosen.config.modes.empty() && references == References::Refused) {
        throw UsageError(fmt::format("{} is what the other modes are held to; name one of them", chosen.name));
      }
      if (!chosen.unfit) chosen.validate();
      selected.set(chosen.name, chosen);
    }
  }
  return selected.values();
}

std::vector<Case> select_faults(const std::vector<std::string>& patterns, const Options& options) {
  Named<Case> selected;
  for (const std::string& pattern : patterns.empty() ? std::vector<std::string>{"*"} : patterns) {
    if (!is_glob(pattern)) fault_named(pattern);
    bool any = false;
    for (const auto& [name, fault] : registry().faults) {
      const std::optional<std::string> showcase = matches(pattern, name) ? showcase_of(fault) : std::nullopt;
      if (!showcase) continue;
      Options with_fault = options;
      with_fault.fault = name;
      with_fault.steps = std::max(options.steps, fault.first_step + 1);
      Case chosen = Case::make(*showcase, with_fault);
      if (!chosen.unfit) chosen.unfit = why_fault_is_unfit(chosen);
      if (!chosen.unfit) chosen.unfit = chosen.why_mesh_is_unfit();
      if (!chosen.unfit) chosen.validate();
      selected.set(name, chosen);
      any = true;
    }
    if (!any) throw UsageError(fmt::format("'{}' selects no fault; `lockstep list` shows the faults", pattern));
  }
  return selected.values();
}

Listing list_everything(const Options& options) {
  Listing listing{.gpus = gpu::count()};
  for (const std::string& name : all_pairs()) {
    const Case pair = Case::make(name, options);
    listing.pairs.push_back({.name = name, .reason = pair.unfit.value_or(""), .needs = needs_of(pair)});
  }
  for (const auto& [name, fault] : registry().faults) {
    const std::optional<std::string> showcase = showcase_of(fault);
    if (!showcase) continue;
    listing.changes.push_back({.name = name,
                               .shown_on = *showcase,
                               .summary = fault.summary,
                               .causes = fault.causes,
                               .needs = needs_of(Case::make(*showcase, options))});
  }
  return listing;
}

}  // namespace lockstep
