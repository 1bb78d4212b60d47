#include "harness/core/judge/judge.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "harness/core/judge/diagnosis.hpp"
#include "harness/core/judge/margins.hpp"
#include "harness/core/judge/rows.hpp"
#include "harness/core/system/shell.hpp"

namespace lockstep {
namespace {

/// The common case, decided without any arithmetic.
bool all_same_bits(const Record& first, const Record& second) {
  return first.size() == second.size() && std::ranges::all_of(first, [&](const auto& item) {
           const Array* other = second.find(item.first);
           return other != nullptr && same_bits(item.second, *other);
         });
}

bool most_are_missing(const Comparisons& rows) {
  const auto missing = [](const Comparison& row) {
    return row.kind == Kind::Gradient && row.standing == Standing::OnlyInReference;
  };
  return 2 * std::ranges::count_if(rows, missing) > std::ranges::count(rows, Kind::Gradient, &Comparison::kind);
}

bool outputs_identical(const Comparisons& rows) {
  return std::ranges::all_of(
      rows, [](const Comparison& row) { return row.kind != Kind::Output || row.standing == Standing::Identical; });
}

}  // namespace

Judge::Judge(std::string check, Formats formats, std::shared_ptr<Rules> rules, JudgeOptions options)
    : formats_(formats), rules_(std::move(rules)), options_(std::move(options)), tally_{.check = std::move(check)} {}

void Judge::start(const Record& reference, const Record& candidate) {
  Comparisons rows = rules_->start(reference, candidate, formats_);
  count(0, rows);
  find(0, diagnose_as(Cause::InitialStateDiffers, "before it began", "The two sides built other values", rows));
  if (tally_.finding) mapper_.add(0, std::move(rows));
}

void Judge::enter(std::int64_t index, const Record& left, const Record& entering) {
  const auto hold = [&](Cause cause, const char* what, Comparisons rows) {
    find(index, diagnose_as(cause, "on entering it", what, rows));
    if (tally_.finding) mapper_.add(index, std::move(rows));
  };
  if (!all_same_bits(left, entering))
    hold(Cause::StaleState, "The state changed between the steps", compare_states(left, entering, 0));
  hold(Cause::ReplicasDiffer, "Replicas are not equal", compare_replicas(entering, /*with_statistics=*/true));
}

void Judge::note_losses(const Record& reference, const Record& candidate) {
  const auto loss_in = [](const Record& record) {
    const Array* loss = record.find("loss");
    return loss != nullptr && loss->size() == 1 ? loss->element(0) : NAN;
  };
  if (tally_.losses.reference.size() == Losses::kMostSteps) return;
  tally_.losses.reference.push_back(loss_in(reference));
  tally_.losses.candidate.push_back(loss_in(candidate));
}

void Judge::blame_entering(std::int64_t index, const Record& reference, const Record& candidate) {
  if (!tally_.finding || tally_.finding->step != index || tally_.finding->cause == Cause::InputsDiffer) return;
  // An EMA is recorded later than the rest, since a loop updates it after the optimizer.
  const auto at_hand = [](const std::string& key) { return holds_state(key) && kind_of(key) != Kind::Ema; };
  std::optional<Finding> finding = diagnose_as(
      Cause::StaleState, "on entering it", "The two loops changed their state differently between the steps",
      compare_initial_states(only(reference, at_hand), only(candidate, at_hand), formats_.storage));
  if (!finding) return;
  finding->step = index;
  tally_.finding = std::move(finding);
}

void Judge::hold_entering(std::int64_t index, const Record& left, const Record& reference, const Record& candidate) {
  Comparisons rows;
  for (const auto& [key, array] : candidate) {
    const Array* before = left.find(key);
    const Array* other = reference.find(key);
    if (before == nullptr || other == nullptr || same_bits(*before, array) || !same_bits(*before, *other) ||
        kind_of(key) == Kind::Ema)
      continue;
    const Record kept{{key, *before}};
    std::ranges::move(compare_states(kept, {{key, array}}, tolerance::initial(before->precision())),
                      std::back_inserter(rows));
  }
  apply_tolerances(rows);
  find(index,
       diagnose_as(Cause::StaleState, "on entering it", "Only the candidate's state changed between the steps", rows));
}

void Judge::hold_averages(std::int64_t index, const Record& reference, const Record& candidate) {
  Gap weights;
  Gap averages;
  Comparisons rows = compare_states(reference, candidate, tolerance::initial(formats_.storage));
  for (const Comparison& row : rows) {
    if (row.kind == Kind::Parameter) weights += row.gap;
    if (row.kind == Kind::Ema) averages += row.gap;
  }
  if (averages.distance() <= tolerance::drift::kEmaProof * weights.distance()) return;
  std::erase_if(rows, [](const Comparison& row) { return row.kind != Kind::Ema; });
  apply_tolerances(rows);
  find(index, diagnose_as(Cause::StaleState, "on entering it", "The weights agree, and their average differs", rows));
}

void Judge::step(std::int64_t index, const Step& step) {
  auto [rows, skipped] = rules_->step(index, step, formats_);
  note_losses(step.reference, step.candidate);
  if (skipped) tally_.skipped_steps.push_back(index);
  identical_ = identical_ && !skipped;
  apply_tolerances(rows);
  count(index, rows);
  ++tally_.steps;

  std::optional<Finding> finding = diagnose_step(rows, surroundings());
  const bool missing = finding && finding->cause == Cause::MissingGradient;
  const std::optional<Finding> earlier = std::exchange(suspicion_, std::nullopt);
  if (missing && earlier && earlier->tensor == finding->tensor) {
    find(earlier->step, earlier);
  } else if (missing && precision() != Precision::Float64 && !outputs_identical(rows) && !most_are_missing(rows)) {
    // Rounding can route a sample past a layer, but hardly past the same one twice running.
    suspicion_ = finding;
    suspicion_->step = index;
    unjudged_.insert(finding->tensor);
    tally_.open.insert(finding->tensor);
    ++unjudged_gradients_;
  } else {
    find(index, std::move(finding));
  }
  mapper_.add(index, std::move(rows));
}

void Judge::evaluation(std::int64_t index, const Step& step) {
  Comparisons rows = rules_->evaluation(step, formats_);
  apply_tolerances(rows);
  count(index, rows);
  find(index, diagnose_step(rows, surroundings()));
  mapper_.add(index, std::move(rows));
}

Surroundings Judge::surroundings() const {
  return {.one_replica = options_.replicas == 1, .autocast = precision() > std::max(formats_.storage, Precision::Tf32)};
}

void Judge::narrow(Precision precision) { formats_.arithmetic = std::max(formats_.arithmetic, precision); }

void Judge::apply_tolerances(Comparisons& rows) const {
  for (const UserTolerance& given : options_.tolerances) {
    for (Comparison& row : rows) {
      const bool apart = row.standing == Standing::Inconclusive || row.standing == Standing::Differs;
      const bool measured = row.standing <= Standing::Agrees || apart;
      if (!measured || !matches(given.keys, row.key)) continue;
      row.allowance = std::max(row.allowance, given.gap);
      if (apart && row.relative <= given.gap) row.standing = Standing::Agrees;
    }
  }
}

void Judge::count(std::int64_t index, const Comparisons& rows) {
  const double typical = typical_element(rows);
  for (const Comparison& row : rows) {
    const bool gradient = row.kind == Kind::Gradient;
    gradients_ += gradient ? 1 : 0;
    identical_ = identical_ && row.gap.difference_squares == 0 && row.standing != Standing::Agrees;
    const bool sharp = is_updated(row.kind) && row.standing == Standing::Agrees && row.allowance <= tolerance::kSharp;
    same_passes_ = same_passes_ && (row.standing == Standing::Identical || sharp);
    reference_learns_ = reference_learns_ || (gradient && row.gap.reference_squares > 0);
    reference_moves_ =
        reference_moves_ ||
        (row.kind == Kind::Parameter && (row.gap.origin_squares > 0 || row.resized) && row.gap.reference_squares > 0);
    if (row.standing == Standing::Invalid && invalid_.empty()) invalid_ = fmt::format("{} at step {}", row.key, index);
    if (row.standing == Standing::Inconclusive && open_.empty()) {
      open_ = fmt::format(
          "At step {}, {} differs by {:.2g}. That is more than rounding should cause, but within the bound.", index,
          row.key, row.relative);
    }
    if (row.standing == Standing::Unjudged || row.standing == Standing::Inconclusive) {
      unjudged_.insert(row.key);
      if (row.standing == Standing::Inconclusive) tally_.open.insert(row.key);
      if (gradient) tally_.sharpness[row.key].of_scale = INFINITY;
      unjudged_gradients_ += gradient && row.standing == Standing::Unjudged ? 1 : 0;
      continue;
    }
    ++tally_.tensors;
    if (row.diverges() || row.allowance == 0) continue;
    tally_.allowance_used = std::max(tally_.allowance_used, row.relative / row.allowance);
    if (options_.gradients_seen ? gradient : row.kind == Kind::Parameter) {
      tally_.resolution = std::max(tally_.resolution.value_or(0), row.allowance);
      tally_.worst_gap = std::max(tally_.worst_gap, row.relative);
      add_sharpness(row, typical);
    }
  }
}

/// The rules measure a small gradient against a typical one. That is only its due if it is mere rounding.
void Judge::add_sharpness(const Comparison& row, double typical) {
  const double norm = row.gap.reference();
  if (norm == 0) return;
  const double scale = std::max(norm, typical * std::sqrt(static_cast<double>(row.gap.elements)));
  const double against = scale > tolerance::drift::kNegligibleGradient * norm ? scale : norm;
  const double caught = (row.allowance + row.relative) * scale / against;
  // Any error at all would have left this tensor coarse, so none can hide in a pass.
  const bool is_exact = row.standing == Standing::Identical && caught > tolerance::kCoarse;
  tally_.sharpness[row.key].add(is_exact ? row.allowance : caught, against, norm);
}

void Judge::find(std::int64_t index, std::optional<Finding> finding) {
  if (tally_.finding || !finding) return;
  finding->step = index;
  tally_.finding = std::move(finding);
}

std::string Judge::why_no_evidence() const {
  if (!invalid_.empty()) {
    return fmt::format("{} is NaN or out of range on both sides, which proves nothing. Make the reference train first.",
                       invalid_);
  }
  if (tally_.steps > 0 && std::ssize(tally_.skipped_steps) == tally_.steps) {
    return "Every step overflowed and was skipped. Run more --steps, or start from a lower loss scale.";
  }
  const bool idle = (options_.gradients_seen && !reference_learns_) || (options_.updates_seen && !reference_moves_);
  if (tally_.steps == 0 || (idle && !options_.has_trained)) {
    return "The reference never had a gradient or never updated, so there was nothing to compare. Check the loss, the "
           "learning rate, and that parameters are trainable.";
  }
  return "";
}

std::string Judge::why_open() const {
  if (!open_.empty()) return open_;
  if (suspicion_) {
    return fmt::format("{} is missing at the last step, which rounding can cause once. Run more --steps.",
                       suspicion_->tensor);
  }
  if (static_cast<double>(unjudged_gradients_) > tolerance::kMostUnjudged * static_cast<double>(gradients_)) {
    return fmt::format(
        "{} of {} gradients move too much under rounding to be judged, as they do at tied maxima or with few samples "
        "in a batch norm. Try a larger --batch, fewer --replicas or another --seed.",
        unjudged_gradients_, gradients_);
  }
  return "";
}

Judgement Judge::judgement() const {
  Judgement result = tally_;
  result.precision = precision();
  result.same_passes = same_passes_ && tally_.skipped_steps.empty();
  result.unjudged.assign(unjudged_.begin(), unjudged_.end());
  if (!result.finding) {
    result.reason = why_no_evidence();
    result.why_open = why_open();
    result.only_open = result.reason.empty() && !result.why_open.empty();
    if (result.only_open) result.reason = result.why_open;
  }
  if (result.finding) {
    result.verdict = Verdict::Diverged;
    result.finding->map = mapper_.map(result.finding->tensor);
  } else if (result.reason.empty()) {
    result.verdict = identical_ ? Verdict::Identical : Verdict::Equivalent;
  }
  if (!passes(result.verdict)) result.resolution.reset();
  rules_->qualify(result);
  return result;
}

std::optional<Finding> judge_repetition(std::int64_t index, const Record& first, const Record& second) {
  if (all_same_bits(first, second)) return std::nullopt;
  Comparisons rows = compare_states(first, second, 0);
  std::optional<Finding> finding =
      diagnose_as(Cause::NotRepeatable, "from its own repetition", "Two runs of one seed differ", rows);
  if (!finding) return finding;
  HeatMapper mapper;
  mapper.add(index, std::move(rows));
  finding->step = index;
  finding->map = mapper.map(finding->tensor);
  return finding;
}

}  // namespace lockstep
