#include <fmt/format.h>

#include "harness/core/engine/driver.hpp"

namespace lockstep {

Judgement check_repeatability(CheckContext& context) {
  Judgement result{.check = kRepeatabilityCheck, .precision = context.setup.formats.storage};
  const std::unique_ptr<Trainer> first = context.candidate->lead({.repeat = 1});
  const std::unique_ptr<Trainer> second = context.candidate->lead({.repeat = 2});
  const auto hold = [&](Record (Trainer::*call)()) {
    const Record one = (*first.*call)();
    const Record other = (*second.*call)();
    const CheckContext::Overhead overhead(context);
    if (!result.finding) result.finding = judge_repetition(context.start + result.steps, one, other);
    result.tensors += static_cast<std::int64_t>(one.size());
  };
  for (; result.steps < context.steps && !result.finding; ++result.steps) {
    context.progress(fmt::format("{}, step {} of {}", result.check, result.steps + 1, context.steps));
    hold(&Trainer::enter);
    hold(&Trainer::step);
  }
  result.verdict = result.finding ? Verdict::Diverged : Verdict::Identical;

  const std::string reason = context.candidate->why_unrepeatable();
  if (reason.empty()) return result;
  context.notes.push_back(reason + ".");
  if (!result.finding) return result;
  return {.check = result.check, .precision = result.precision, .verdict = Verdict::Skipped, .reason = reason};
}

}  // namespace lockstep
