#include <fmt/format.h>

#include "harness/judge/judge.hpp"
#include "harness/run/records.hpp"
#include "harness/run/trial.hpp"

namespace lockstep {

Judgement check_repeatability(Trial& trial) {
  Judgement result{.check = "repeatability", .precision = trial.job.storage};
  const auto first = trial.make_candidate(trial.job);
  const auto second = trial.make_candidate(trial.job);
  const auto hold = [&](Tensors (Trainer::*call)()) {
    const Tensors one = (*first.*call)();
    const Tensors other = (*second.*call)();
    const Trial::Overhead overhead(trial);
    if (!result.finding) result.finding = judge_repetition(result.steps, as_record(one), as_record(other));
    result.tensors += static_cast<std::int64_t>(one.size());
  };
  for (; result.steps < trial.steps && !result.finding; ++result.steps) {
    trial.progress(fmt::format("{}, step {} of {}", result.check, result.steps + 1, trial.steps));
    hold(&Trainer::enter);
    hold(&Trainer::step);
  }
  result.verdict = result.finding ? Verdict::Diverged : Verdict::Identical;
  return result;
}

}  // namespace lockstep
