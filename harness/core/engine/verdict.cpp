#include "harness/core/engine/verdict.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "harness/core/engine/account.hpp"
#include "harness/core/engine/working_resolution.hpp"
#include "harness/core/judge/margins.hpp"

namespace lockstep {
namespace {

using Checks = std::vector<Judgement>;

Kind phase_of(const Finding& finding) {
  if (finding.cause == Cause::KernelError) return Kind::Input;
  if (finding.location) return finding.location->backward ? Kind::Gradient : Kind::Output;
  return kind_of(finding.tensor);
}

/// Null unless the layers diverge.
const Finding* finding_of_layers(const Checks& checks) {
  return !checks.empty() && checks.back().check == kLayersCheck && checks.back().finding ? &*checks.back().finding
                                                                                         : nullptr;
}

/// The earliest finding. Within a step a wrong kernel explains all else, then a run that does not repeat; after those
/// the earlier phase wins, and then the sharper check. The layers see only the two passes, so they give way to any
/// finding in float64, and to any that a wrong pass cannot have caused.
const Finding* first_finding(const Checks& checks) {
  const auto order = [](const Finding& finding) {
    return std::tuple{finding.step, finding.cause != Cause::KernelError, finding.cause != Cause::NotRepeatable,
                      phase_of(finding)};
  };
  const Finding* layers = finding_of_layers(checks);
  const Judgement* first = nullptr;
  for (const Judgement& check : checks) {
    if (check.finding && &*check.finding != layers &&
        (first == nullptr || order(*check.finding) < order(*first->finding)))
      first = &check;
  }
  if (first == nullptr || layers == nullptr) return first != nullptr ? &*first->finding : layers;
  const Finding& other = *first->finding;
  if (layers->step != other.step) return layers->step < other.step ? layers : &other;
  const bool may_follow =
      other.cause == Cause::GradientDiffers || other.cause == Cause::UpdateDiffers || other.cause == Cause::UpdateScale;
  return first->precision != Precision::Float64 && may_follow && order(*layers) < order(other) ? layers : &other;
}

/// Adds the layer to a finding about a whole pass.
void locate(Finding& finding, const Finding& layers) {
  const Kind phase = phase_of(finding);
  const bool kernel = finding.cause == Cause::KernelError;
  if (finding.location || !layers.location || layers.step != finding.step) return;
  // Wrong code between two cuts may change their gradients by far more than their values.
  if (!kernel && phase == Kind::Output && layers.location->backward && finding.cause == Cause::ForwardDiffers) {
    finding.location = layers.location;
    finding.evidence.push_back(fmt::format("Layer by layer, it shows {}. {}", layers.phase, layers.evidence.front()));
    finding.advice = fmt::format("Look at the code around {}. {}", layers.location->layer, finding.advice);
    return;
  }
  if (finding.cause == Cause::MissingGradient || finding.cause == Cause::NotRepeatable ||
      (!kernel && (phase < Kind::Output || phase > Kind::GradientNorm)) || !layers.phase.starts_with(finding.phase))
    return;
  finding.location = layers.location;
  finding.phase = layers.phase;
  finding.evidence.insert(kernel ? finding.evidence.end() : finding.evidence.begin(), layers.evidence.begin(),
                          layers.evidence.end());
  // The usual advice lists all that it might be, which the layer has narrowed down.
  if (!kernel)
    finding.advice = layers.advice + (finding.advice == advice_for(finding.cause) ? "" : " " + finding.advice);
}

/// The audit knows operators and no tensors. Another check may have seen where the damage shows.
Finding completed(Finding finding, const Checks& checks) {
  for (const Judgement& check : checks) {
    if (!check.finding || check.finding->step != finding.step) continue;
    if (finding.tensor.starts_with("kernel/")) finding.tensor = check.finding->tensor;
    if (finding.map.steps.empty()) finding.map = check.finding->map;
  }
  if (const Finding* layers = finding_of_layers(checks)) locate(finding, *layers);
  return finding;
}

/// Null unless there is such a check, and it passed.
const Judgement* passed(const Checks& checks, const char* name) {
  const auto found = std::ranges::find(checks, name, &Judgement::check);
  return found != checks.end() && passes(found->verdict) ? &*found : nullptr;
}

/// That of the median tensor, or infinity unless the layers passed.
double usual_resolution(const Checks& checks) {
  std::vector<double> all;
  if (const Judgement* layers = passed(checks, kLayersCheck)) {
    for (const auto& item : layers->sharpness) all.push_back(item.second.resolution());
  }
  return all.empty() ? INFINITY : Spread::of(all).median;
}

bool is_sharp_by_layers(const Checks& checks) {
  return usual_resolution(checks) <= tolerance::kCoarse && passed(checks, kLayersCheck)->open.empty();
}

/// The first inconclusive check that no other settles. Both sets of rules may have judged the working format, and then
/// a pass under either will do. The probed rules are coarse there, though, so theirs needs float64 beside it.
/// What the reruns of a training leave open goes into the account instead, tensor by tensor.
const Judgement* unsettled(const Checks& checks, bool reruns) {
  const auto is_open = [&](const Judgement& check) {
    if (check.verdict != Verdict::Inconclusive) return false;
    if (reruns) return !check.only_open;
    // Errors that are large over a whole pass, and in no layer, are rounding that the layers have amplified.
    if (check.check == kEndToEndCheck && check.only_open && is_sharp_by_layers(checks)) return false;
    if (check.check == kTracesCheck) {
      return passed(checks, kLogicCheck) == nullptr ||
             (passed(checks, kEndToEndCheck) == nullptr && !is_sharp_by_layers(checks));
    }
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
  for (const char* name : {kTracesCheck, kEndToEndCheck, kBackwardCheck, kLayersCheck}) {
    if (const Judgement* check = passed(checks, name); check != nullptr && check->resolution)
      finest = std::min(finest.value_or(INFINITY), *check->resolution);
  }
  return finest;
}

/// A pass that is far off in float64 and right in the working format most likely reads its numbers as floats.
void suggest_no_float64(Finding& finding, const Checks& checks) {
  const Judgement& logic = checks.front();
  const Judgement* layers = passed(checks, kLayersCheck);
  const Kind phase = phase_of(finding);
  if (logic.check != kLogicCheck || !logic.finding || layers == nullptr || passed(checks, kEndToEndCheck) == nullptr ||
      (phase != Kind::Output && phase != Kind::Gradient) || finding.error < 4 * usual_resolution(checks))
    return;
  finding.evidence.push_back(fmt::format("That is in float64. In {}, every layer agrees.", name_of(layers->precision)));
  finding.advice =
      "Look for a kernel that takes its tensors for float32 without asking. If the mode is not meant to run in "
      "float64, give it `.has_float64 = false`, and it is judged in its own format.";
}

/// Empty if there is a pass.
std::string why_inconclusive(const Checks& checks, const CheckContext& context, std::int64_t steps) {
  const Setup& setup = context.setup;
  if (const Judgement* open = unsettled(checks, context.reruns))
    return open->reason + (open->remedy.empty() ? "" : "\n" + open->remedy);
  if (context.reruns) return "";
  if (steps < setup.least_steps)
    return fmt::format("These steps stop short of what the mode does. Use --steps {} or more.", setup.least_steps);
  if (const Judgement* logic = passed(checks, kLogicCheck);
      logic != nullptr && logic->resolution.value_or(INFINITY) >= tolerance::kCoarsestResolution) {
    return "Rounding alone could hide an error as large as the gradient. Keep the model in the format of its weights, "
           "or "
           "try a larger --batch.";
  }
  return passed(checks, kTracesCheck) != nullptr || passed(checks, kEndToEndCheck) != nullptr ||
                 is_sharp_by_layers(checks)
             ? ""
             : "No check could judge these runs.";
}

}  // namespace

CaseResult joint_verdict(Checks checks, const CheckContext& context, std::int64_t steps) {
  const Setup& setup = context.setup;
  CaseResult result{.verdict = Verdict::Inconclusive};
  if (const Finding* finding = first_finding(checks)) {
    result.verdict = Verdict::Diverged;
    result.finding = completed(*finding, checks);
    if (!setup.own_loop) suggest_no_float64(*result.finding, checks);
  } else if (result.reason = why_inconclusive(checks, context, steps); result.reason.empty()) {
    result.working = working_resolution_of(checks, setup.formats);
    result.resolution = resolution_of(checks, setup.formats);
    if (!result.resolution && !result.working->tensors.empty())
      result.resolution = result.working->tensors.front().second;
    const bool identical = std::ranges::all_of(checks, [&](const Judgement& check) {
      return check.verdict == Verdict::Identical || check.check == kKernelCheck || check.check == kLayersCheck ||
             (setup.own_loop && check.verdict == Verdict::Skipped);
    });
    result.verdict = identical ? Verdict::Identical : Verdict::Equivalent;
  }
  const std::int64_t end = result.finding ? result.finding->step + 1 : context.start + steps;
  for (std::int64_t step = context.start; step < end; ++step) result.judged.steps.push_back(step);
  // Where every bit agrees, it does not matter what the layers could not tell apart.
  if (result.working && result.working->tensors.empty() && checks.back().check == kLayersCheck)
    checks.back().omissions.clear();
  result.checks = std::move(checks);
  open_account(result);
  return result;
}

}  // namespace lockstep
