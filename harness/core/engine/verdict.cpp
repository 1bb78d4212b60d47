#include "harness/core/engine/verdict.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "harness/core/engine/context.hpp"
#include "harness/core/judge/margins.hpp"

namespace lockstep {
namespace {

using Checks = std::vector<Judgement>;

/// The earliest finding. Within a step a wrong kernel explains all else, then a run that does not repeat; after those
/// the earlier phase wins, and then the sharper check.
const Finding* first_finding(const Checks& checks) {
  const auto order = [](const Finding& finding) {
    const bool kernel = finding.cause == Cause::KernelError;
    return std::tuple{finding.step, !kernel, finding.cause != Cause::NotRepeatable,
                      kernel ? Kind::Input : kind_of(finding.tensor)};
  };
  const Finding* first = nullptr;
  for (const Judgement& check : checks) {
    if (check.finding && (first == nullptr || order(*check.finding) < order(*first))) first = &*check.finding;
  }
  return first;
}

/// The audit knows operators and no tensors. Another check may have seen where the damage shows.
Finding completed(Finding finding, const Checks& checks) {
  for (const Judgement& check : checks) {
    if (!check.finding || check.finding->step != finding.step) continue;
    if (finding.tensor.starts_with("kernel/")) finding.tensor = check.finding->tensor;
    if (finding.map.steps.empty()) finding.map = check.finding->map;
  }
  return finding;
}

/// Null unless there is such a check, and it passed.
const Judgement* passed(const Checks& checks, const char* name) {
  const auto found = std::ranges::find(checks, name, &Judgement::check);
  return found != checks.end() && passes(found->verdict) ? &*found : nullptr;
}

/// The first inconclusive check that no other settles. Both sets of rules may have judged the working format, and then
/// a pass under either will do. The probed rules are coarse there, though, so theirs needs float64 beside it.
const Judgement* unsettled(const Checks& checks) {
  const auto is_open = [&](const Judgement& check) {
    if (check.verdict != Verdict::Inconclusive) return false;
    if (check.check == kTracesCheck)
      return passed(checks, kLogicCheck) == nullptr || passed(checks, kEndToEndCheck) == nullptr;
    return check.check == kLogicCheck || passed(checks, kTracesCheck) == nullptr;
  };
  const auto found = std::ranges::find_if(checks, is_open);
  return found != checks.end() ? &*found : nullptr;
}

std::optional<double> resolution_of(const Checks& checks, const Formats& formats) {
  // Float64 says nothing of a mode that only changes the arithmetic.
  const Judgement* logic = passed(checks, kLogicCheck);
  if (logic != nullptr && formats.arithmetic <= formats.storage) return logic->resolution;
  std::optional<double> finest;
  for (const char* name : {kTracesCheck, kEndToEndCheck, kBackwardCheck}) {
    if (const Judgement* check = passed(checks, name); check != nullptr && check->resolution)
      finest = std::min(finest.value_or(INFINITY), *check->resolution);
  }
  return finest;
}

/// Empty if there is a pass.
std::string why_inconclusive(const Checks& checks, const Setup& setup, std::int64_t steps) {
  if (const Judgement* open = unsettled(checks))
    return open->reason + (open->remedy.empty() ? "" : "\n" + open->remedy);
  if (steps < setup.least_steps)
    return fmt::format("These steps stop short of what the mode does. Use --steps {} or more.", setup.least_steps);
  if (const Judgement* logic = passed(checks, kLogicCheck);
      logic != nullptr && logic->resolution.value_or(INFINITY) >= tolerance::kCoarsestResolution) {
    return "Rounding alone could hide an error as large as the gradient. Keep the model in the format of its weights, "
           "or "
           "try a larger --batch.";
  }
  return passed(checks, kTracesCheck) != nullptr || passed(checks, kEndToEndCheck) != nullptr
             ? ""
             : "No check could judge these runs.";
}

}  // namespace

CaseResult joint_verdict(Checks checks, const Setup& setup, std::int64_t steps) {
  CaseResult result{.verdict = Verdict::Inconclusive};
  if (const Finding* finding = first_finding(checks)) {
    result.verdict = Verdict::Diverged;
    result.finding = completed(*finding, checks);
  } else if (result.reason = why_inconclusive(checks, setup, steps); result.reason.empty()) {
    result.resolution = resolution_of(checks, setup.formats);
    const bool identical = std::ranges::all_of(checks, [&](const Judgement& check) {
      return check.verdict == Verdict::Identical || check.check == kKernelCheck ||
             (setup.own_loop && check.verdict == Verdict::Skipped);
    });
    result.verdict = identical ? Verdict::Identical : Verdict::Equivalent;
  }
  result.checks = std::move(checks);
  return result;
}

}  // namespace lockstep
