#include "harness/core/rules/own_loop_rules.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "harness/core/judge/margins.hpp"
#include "harness/core/judge/rows.hpp"
#include "harness/core/rules/alignment.hpp"
#include "harness/core/system/wording.hpp"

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

/// For each parameter, the coarsest format in which either side stores it, its gradient or its optimizer state.
std::unordered_map<std::string, Precision> formats_by_parameter(const Sides& sides) {
  std::unordered_map<std::string, Precision> formats;
  for (const Record* side : {&sides.reference, &sides.candidate}) {
    for (const auto& [text, array] : *side) {
      const Key key = Key::parse(text);
      if (key.kind == Kind::Gradient || key.kind == Kind::Parameter || key.kind == Kind::OptimizerState)
        formats[key.name] = std::max(formats[key.name], array.precision());
    }
  }
  return formats;
}

}  // namespace

void OwnLoopRules::allow_early_rounding(Comparisons& rows) {
  const auto differs = [](const Comparison& row) { return row.standing == Standing::Differs; };
  if (std::ranges::none_of(rows, differs)) return;
  Distances moved = early_rounding_(file_);
  // One probe can leave a scalar nearly unmoved by chance, so none counts as quieter than the median gradient.
  std::vector<double> shares;
  for (const Comparison& row : rows_of(rows, Kind::Gradient, Kind::Gradient)) {
    if (row.gap.reference() > 0) shares.push_back(moved[row.key] / row.gap.reference());
  }
  std::ranges::sort(shares);
  const double median = shares.empty() ? 0 : shares[shares.size() / 2];
  for (Comparison& row : rows) {
    if (!differs(row) || row.allowance == 0) continue;
    const double allowed =
        tolerance::kEarlyRoundingMargin *
        std::max(moved[row.key] / row.gap.distance() * row.relative, tolerance::is_measured(row.kind) ? median : 0);
    if (row.relative > allowed) continue;
    row.standing = Standing::Agrees;
    row.allowance = allowed;
    rounded_early_ = std::max(rounded_early_, row.relative);
  }
}

void OwnLoopRules::doubt(Comparisons& rows, const Sides& sides, Formats formats) const {
  auto stored = formats_by_parameter(sides);
  for (Comparison& row : rows) {
    const bool update = formats.storage != Precision::Float64 && row.standing == Standing::Differs &&
                        is_state(row.kind) && row.kind != Kind::Buffer;
    if (update && row.allowance > 0 &&
        row.gap.distance() <= tolerance::of_increment(stored[Key::parse(row.key).name]) * row.gap.reference()) {
      row.standing = Standing::Agrees;
      row.allowance = row.relative;
    } else if (update && pair_.declares(declared::kPassesInUpdate)) {
      row.standing = Standing::Unjudged;
    } else if (update || (row.diverges() && !why_apart_.empty())) {
      row.standing = Standing::Inconclusive;  // an optimizer may compute in fewer bits than it stores
    }
  }
}

Comparisons OwnLoopRules::start(const Record& /*reference*/, const Record& /*candidate*/, Formats /*formats*/) {
  return {};
}

Rules::Compared OwnLoopRules::step(std::int64_t index, const Step& step, Formats formats) {
  file_ = index - pair_.reference.start;
  why_apart_ = pair_.why_forward_may_differ(step.reference, step.candidate);
  if (first_why_apart_.empty()) first_why_apart_ = why_apart_;
  const Sides sides = probed_part(step.reference, step.candidate, pair_);
  Comparisons rows =
      ProbedRules::step(index, {step.before, sides.reference, sides.candidate, step.probe, false, step.last_probe},
                        formats)
          .rows;
  for (Comparison& row : rows) {
    // A tie that the probe broke excuses no more than it moved.
    if (row.standing == Standing::Unjudged && row.relative > row.allowance) row.standing = Standing::Inconclusive;
  }
  if (formats.storage == Precision::Float64) allow_early_rounding(rows);

  const bool skipped = pair_.reference.skipped.contains(file_) || pair_.candidate.skipped.contains(file_);
  if (skipped)
    std::erase_if(rows, [](const Comparison& row) { return row.kind >= Kind::Gradient && row.kind != Kind::Buffer; });
  const bool gradients_agree =
      std::ranges::none_of(rows, [](const Comparison& row) { return row.kind == Kind::Gradient && row.diverges(); }) ||
      loss_explains_nothing(rows);
  for (Comparison& row : rows) {
    if (row.kind == Kind::Loss && row.diverges() && gradients_agree && pair_.declares(declared::kInferredLoss))
      row.standing = Standing::Unjudged;
  }
  if (formats.storage == Precision::Float64 && step.reference.find(kOtherDraw) != nullptr)
    rows.insert(rows.begin(), {.key = kOtherDraw, .kind = Kind::Draw, .standing = Standing::Differs});
  pair_.excuse_shared_drift(step.reference, step.candidate, rows);
  doubt(rows, sides, formats);
  return {.rows = std::move(rows), .skipped = skipped};
}

Comparisons OwnLoopRules::evaluation(const Step& step, Formats formats) {
  const Sides sides = probed_part(step.reference, step.candidate, pair_);
  Comparisons rows = ProbedRules::evaluation({step.before, sides.reference, sides.candidate, step.probe}, formats);
  // What a loop exports may be converted, which the drift rules allow for.
  std::erase_if(rows, [](const Comparison& row) { return row.kind == Kind::Export; });
  if (formats.storage == Precision::Float64) allow_early_rounding(rows);
  doubt(rows, sides, formats);
  return rows;
}

void OwnLoopRules::qualify(Judgement& judgement) const {
  if (!first_why_apart_.empty()) judgement.why_open += " " + first_why_apart_;
  if (rounded_early_ == 0) return;
  judgement.omissions.push_back(
      {Omission::Rounded, "the logic",
       fmt::format("in float64 the sides differ by up to {}, which a probe puts down to tensors that were rounded "
                   "before they could be widened",
                   as_share(rounded_early_))});
}

}  // namespace lockstep
