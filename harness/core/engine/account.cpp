#include "harness/core/engine/account.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/core/engine/context.hpp"
#include "harness/core/judge/margins.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {
namespace {

/// Null unless it went through all its steps.
const Judgement* completed_check(const CaseResult& result, const char* name) {
  const auto found = std::ranges::find(result.checks, name, &Judgement::check);
  return found != result.checks.end() && (passes(found->verdict) || found->only_open) ? &*found : nullptr;
}

/// Whether a sharper check of the same dtype has measured a tensor that this one could not settle.
bool is_made_up_for(const std::string& key, const Judgement& check, const CaseResult& result) {
  const auto judged_by = [&](const char* name) {
    const Judgement* other = completed_check(result, name);
    return other != nullptr && other != &check && other->precision >= check.precision &&
           std::ranges::count(other->unjudged, key) == 0;
  };
  if (check.check == kLogicCheck) return false;
  const Kind kind = kind_of(key);
  const Judgement* layers = completed_check(result, kLayersCheck);
  const bool of_a_pass = kind >= Kind::Output && kind <= Kind::GradientNorm;
  if (layers != nullptr && layers != &check && (of_a_pass || layers->judged_state.contains(key))) return true;
  if (check.check != kTracesCheck || kind < Kind::Output) return false;
  return judged_by(kLogicCheck) || (kind >= Kind::Parameter && judged_by(kEndToEndCheck)) ||
         (passes(result.verdict) && judged_by(kBackwardCheck));
}

std::string why_noisy(const std::string& key, const Judgement& check) {
  if (kind_of(key) == Kind::Loss || key == kSampleLoss)
    return "the two sides count or share out the loss in other ways, so its gradients were judged in its place";
  return fmt::format("in the check '{}', rounding alone moves that too far, as at a tie", check.check);
}

void add_entries(const Judgement& check, CaseResult& result) {
  const auto add = [&](Omission kind, const std::string& what, const std::string& why) {
    result.unjudged.push_back({kind, what, why});
  };
  std::ranges::copy(check.omissions, std::back_inserter(result.unjudged));
  if (check.verdict == Verdict::Skipped && check.omissions.empty())
    add(Omission::Check, fmt::format("the check '{}'", check.check), check.reason);
  if (check.check == kLogicCheck && passes(check.verdict) && check.precision != Precision::Float64)
    add(Omission::Rounded, "the logic",
        fmt::format("a part of the float64 run computed in {}", name_of(check.precision)));
  if (check.check == kLayersCheck) return;
  for (const std::string& key : check.unjudged) {
    if (check.check == kKernelCheck) {
      add(Omission::Kernels, key, "the audit has no float64 call to compare with");
    } else if (is_made_up_for(key, check, result)) {
      continue;
    } else if (!check.open.contains(key)) {
      add(Omission::Noisy, key, why_noisy(key, check));
    } else if (kind_of(key) == Kind::LearningRate && !check.skipped_steps.empty()) {
      add(Omission::Overflow, key, "one side skipped a step, and may have held its schedule back");
    } else {
      add(Omission::Difference, key, fmt::format("the check '{}' left that open. {}", check.check, check.why_open));
    }
  }
}

/// Either the layers saw updates of 16 bits arrive, or float64 showed what float32 is too short for.
bool updates_were_seen(const CaseResult& result) {
  const Judgement* layers = completed_check(result, kLayersCheck);
  const auto is_parameter = [](const std::string& key) { return kind_of(key) == Kind::Parameter; };
  if (layers != nullptr && std::ranges::any_of(layers->judged_state, is_parameter)) return layers->sound_updates;
  return completed_check(result, kLogicCheck) != nullptr;
}

void split_at(double limit, CaseResult& result) {
  std::erase_if(result.unjudged,
                [](const Unjudged& entry) { return entry.kind == Omission::Coarse || entry.kind == Omission::Fp8; });
  WorkingResolution& working = *result.working;
  const auto past = std::ranges::find_if(working.tensors, [&](const auto& one) { return one.second <= limit; });
  working.coarser.clear();
  for (const std::string& key : working.in_fp8) {
    result.unjudged.push_back(
        {Omission::Fp8, key,
         fmt::format("FP8 rounds that, so it was judged down to an error of {}", as_share(working.fp8_error))});
  }
  if (working.tensors.empty()) return;
  const std::string why =
      fmt::format("in {} an error of up to {} could have gone unseen there, and --max-resolution is {}",
                  name_of(working.precision), as_share(working.tensors.front().second), limit);
  for (const auto& [key, resolution] : std::span(working.tensors.begin(), past)) {
    working.coarser.push_back(key);
    result.unjudged.push_back({Omission::Coarse, key, why});
  }
  working.error = (past != working.tensors.end() ? *past : working.tensors.front()).second;
}

}  // namespace

void open_account(CaseResult& result) {
  std::set<std::int64_t> overflowed;
  for (const Judgement& check : result.checks) {
    add_entries(check, result);
    overflowed.insert(check.skipped_steps.begin(), check.skipped_steps.end());
  }
  if (updates_were_seen(result))
    std::erase_if(result.unjudged, [](const Unjudged& entry) { return entry.kind == Omission::Updates; });
  std::erase_if(result.judged.steps, [&](std::int64_t step) { return overflowed.contains(step); });
  for (const std::int64_t step : overflowed) {
    result.unjudged.push_back(
        {Omission::Overflow, fmt::format("step {}", step), "the gradients overflowed, so there was no update"});
  }
  if (!result.working) return;
  for (const std::string& key : result.working->cancelling) {
    result.unjudged.push_back(
        {Omission::Cancels, key, "that is a sum which all but cancels, so it was judged against its terms"});
  }
  split_at(tolerance::kCoarse, result);
}

void close_account(const Demands& demands, CaseResult& result) {
  if (!passes(result.verdict)) return;
  if (result.working) split_at(demands.max_resolution.value_or(tolerance::kCoarse), result);
  std::ranges::stable_sort(result.unjudged, {}, &Unjudged::kind);
  std::vector<Unjudged> refused;
  std::ranges::copy_if(result.unjudged, std::back_inserter(refused), [&](const Unjudged& entry) {
    return demands.allowed ? could_hide_a_bug(entry.kind) && !demands.allowed->contains(entry.kind)
                           : entry.kind == Omission::Coarse && demands.max_resolution;
  });
  if (refused.empty()) return;
  std::string reason =
      fmt::format("Nothing diverged, but a bug could hide in what was not judged.\n{}", fmt::join(told(refused), "\n"));
  if (demands.allowed) {
    std::set<Omission> kinds;
    for (const Unjudged& entry : refused) kinds.insert(entry.kind);
    reason += "\nTo accept that, add";
    for (const Omission kind : kinds) reason += fmt::format(" --allow {}", name_of(kind));
    reason += ".";
  }
  withdraw(result, Verdict::Inconclusive, reason);
  result.speed.reset();
  result.scaling.clear();
}

}  // namespace lockstep
