#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/core/judge/judge.hpp"
#include "harness/torch/run/records.hpp"
#include "harness/torch/run/trial.hpp"

namespace lockstep {
namespace {

Judgement run_twice(Trial& trial) {
  Judgement result{.check = "repeatability", .precision = trial.config.storage};
  const auto first = trial.make_candidate(trial.config);
  const auto second = trial.make_candidate(trial.config);
  const auto hold = [&](Tensors (Training::*call)()) {
    const Tensors one = (*first.*call)();
    const Tensors other = (*second.*call)();
    const Trial::Overhead overhead(trial);
    if (!result.finding) result.finding = judge_repetition(result.steps, as_record(one), as_record(other));
    result.tensors += static_cast<std::int64_t>(one.size());
  };
  for (; result.steps < trial.steps && !result.finding; ++result.steps) {
    trial.progress(fmt::format("{}, step {} of {}", result.check, result.steps + 1, trial.steps));
    hold(&Training::enter);
    hold(&Training::step);
  }
  result.verdict = result.finding ? Verdict::Diverged : Verdict::Identical;
  return result;
}

}  // namespace

Judgement check_repeatability(Trial& trial, const Determinism& determinism) {
  if (determinism.exceptions().empty() && !determinism.only_if_strict().empty()) {
    trial.notes.push_back(
        fmt::format("The backward pass of {} does not repeat by default, so repeatability was checked with attention's "
                    "deterministic algorithm.",
                    fmt::join(determinism.only_if_strict(), ", ")));
    const Determinism strict(Determinism::Level::Strict);
    return run_twice(trial);
  }
  Judgement result = run_twice(trial);
  if (determinism.exceptions().empty()) return result;
  const std::string reason = fmt::format("{} has no deterministic kernel", fmt::join(determinism.exceptions(), ", "));
  trial.notes.push_back(reason + ".");
  if (!result.finding) return result;
  return {.check = result.check, .precision = result.precision, .verdict = Verdict::Skipped, .reason = reason};
}

}  // namespace lockstep
