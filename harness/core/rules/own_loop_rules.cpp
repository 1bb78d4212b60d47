#include "harness/core/rules/own_loop_rules.hpp"

#include <algorithm>

#include "harness/core/judge/margins.hpp"
#include "harness/core/judge/rows.hpp"
#include "harness/core/rules/alignment.hpp"

namespace lockstep {
namespace {

Sides probed_part(const Record& reference, const Record& candidate, const TracePair& pair) {
  const Sides sides = aligned({.reference = reference, .candidate = candidate}, pair.reference, pair.candidate);
  const auto of = [](const Record& record) {
    return only(record, [&](const std::string& key) {
      const Kind kind = kind_of(key);
      // An integer result is a decision, such as a predicted class.
      const bool decision =
          (kind == Kind::Output || kind == Kind::Evaluation) && record[key].type == Array::Type::Int64;
      return kind >= Kind::Output && kind != Kind::LearningRate && !decision;
    });
  };
  return {.reference = of(sides.reference), .candidate = of(sides.candidate)};
}

}  // namespace

void OwnLoopRules::doubt(Comparisons& rows, Formats formats) const {
  const bool wide = formats.storage == Precision::Float64;
  bool forward_in_doubt = excused_;
  for (Comparison& row : rows) {
    if (!row.diverges()) continue;
    const bool measured = row.standing == Standing::Differs;
    const bool unseen_rounding = wide && measured && row.relative <= tolerance::unseen_rounding(cast_to_);
    // An optimizer may evaluate the loss again, or compute in fewer bits than it stores.
    const bool update = !wide && measured && is_state(row.kind) && row.kind != Kind::Buffer;
    if (forward_in_doubt || unseen_rounding || update) row.standing = Standing::Inconclusive;
    forward_in_doubt = forward_in_doubt || (unseen_rounding && row.kind <= Kind::Loss);
  }
}

Comparisons OwnLoopRules::start(const Record& reference, const Record& candidate, Formats formats) {
  const Sides sides = probed_part(reference, candidate, pair_);
  Comparisons rows = ProbedRules::start(sides.reference, sides.candidate, formats);
  // The follower takes the leader's state for the first step too, so rounding here does no harm.
  std::erase_if(rows, [this](const Comparison& row) {
    return row.standing == Standing::Differs && row.relative <= tolerance::unseen_rounding(cast_to_);
  });
  return rows;
}

Rules::Compared OwnLoopRules::step(std::int64_t index, const Step& step, Formats formats) {
  excused_ = !pair_.why_forward_may_differ(step.reference, step.candidate).empty();
  const Sides sides = probed_part(step.reference, step.candidate, pair_);
  Comparisons rows =
      ProbedRules::step(index, {step.before, sides.reference, sides.candidate, step.probe, false, step.last_probe},
                        formats)
          .rows;

  const std::int64_t file = index - pair_.reference.start;
  const bool skipped = pair_.reference.skipped.contains(file) || pair_.candidate.skipped.contains(file);
  if (skipped)
    std::erase_if(rows, [](const Comparison& row) { return row.kind >= Kind::Gradient && row.kind != Kind::Buffer; });
  const bool gradients_agree =
      std::ranges::none_of(rows, [](const Comparison& row) { return row.kind == Kind::Gradient && row.diverges(); }) ||
      loss_explains_nothing(rows);
  for (Comparison& row : rows) {
    if (row.kind == Kind::Loss && row.diverges() && gradients_agree && pair_.declares(declared::kInferredLoss))
      row.standing = Standing::Unjudged;
  }
  pair_.excuse_shared_drift(step.reference, step.candidate, rows);
  doubt(rows, formats);
  return {.rows = std::move(rows), .skipped = skipped};
}

Comparisons OwnLoopRules::evaluation(const Step& step, Formats formats) {
  const Sides sides = probed_part(step.reference, step.candidate, pair_);
  Comparisons rows = ProbedRules::evaluation({step.before, sides.reference, sides.candidate, step.probe}, formats);
  // What a loop exports may be converted, which the drift rules allow for.
  std::erase_if(rows, [](const Comparison& row) { return row.kind == Kind::Export; });
  doubt(rows, formats);
  return rows;
}

}  // namespace lockstep
