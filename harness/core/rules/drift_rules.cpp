#include "harness/core/rules/drift_rules.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "harness/core/judge/margins.hpp"
#include "harness/core/rules/alignment.hpp"

namespace lockstep {
namespace {

bool is_finite(const Array& array) { return measure(array, array).elements == array.size(); }

Precision coarsest(const Record& record, std::initializer_list<Kind> kinds) {
  Precision found = Precision::Float64;
  for (const auto& [key, array] : record) {
    if (std::ranges::count(kinds, kind_of(key)) > 0) found = std::max(found, array.precision());
  }
  return found;
}

bool has(const Record& record, Kind kind) {
  return std::ranges::any_of(record, [&](const auto& item) { return kind_of(item.first) == kind; });
}

/// A loss scaler leaves the parameters alone when the gradients overflow.
bool was_skipped(const Header& header, std::int64_t step, const Record& before, const Record& after) {
  if (header.skipped.contains(step)) return true;
  const auto unmoved = [&](const auto& item) {
    return kind_of(item.first) != Kind::Parameter ||
           (before.find(item.first) != nullptr && same_bits(before[item.first], item.second));
  };
  if (!has(after, Kind::Parameter) || !std::ranges::all_of(after, unmoved)) return false;
  const Record gradients = after.under("grad/");
  return gradients.empty() ? header.precision == Precision::Float16 && header.records.contains(Kind::Gradient)
                           : !std::ranges::all_of(gradients.values(), is_finite);
}

Formats formats_of(const TracePair& pair, const Sides& first) {
  Formats formats;
  for (const auto& [header, record] :
       {std::pair{&pair.reference, &first.reference}, {&pair.candidate, &first.candidate}}) {
    const Precision stored = coarsest(*record, {Kind::Output, Kind::Gradient, Kind::Parameter});
    formats.arithmetic = std::max({formats.arithmetic, stored, header->precision.value_or(stored)});
  }
  // A run may be stored in a wider format than it had, so its updates may be no finer than float32. A parameter that
  // is stored in a coarser one answers for that alone.
  formats.storage = std::min(formats.arithmetic, Precision::Float32);
  return formats;
}

/// A skipped step must leave no infinity in the parameters or the optimizer.
void add_disturbed(const Record& before, const Record& after, std::size_t Gap::* side, Comparisons& rows) {
  for (const auto& [key, array] : after) {
    const Kind kind = kind_of(key);
    if ((kind == Kind::Parameter || kind == Kind::OptimizerState) && before.find(key) != nullptr &&
        is_finite(before[key]) && !is_finite(array)) {
      rows.push_back({.key = key, .kind = kind, .standing = Standing::NonFinite});
      rows.back().gap.*side = 1;
    }
  }
}

void add_overflows(const Sides& after, Comparisons& rows) {
  const auto is_gradient = [](const std::string& key) { return kind_of(key) == Kind::Gradient; };
  Comparisons broken = compare_states(only(after.reference, is_gradient), only(after.candidate, is_gradient), 0);
  std::erase_if(broken, [](const Comparison& row) { return row.standing != Standing::NonFinite; });
  rows.insert(std::ranges::upper_bound(rows, Kind::Gradient, {}, &Comparison::kind), broken.begin(), broken.end());
}

}  // namespace

std::optional<std::string> DriftRules::Repeats::first_in(const Record& record) {
  std::optional<std::string> repeated;
  std::set<std::pair<std::string, std::int64_t>> now;
  for (const auto& [name, digests] : record.under("draw/")) {
    for (std::size_t i = 0; digests.type == Array::Type::Int64 && i < digests.size(); ++i) {
      const std::pair mask{name, static_cast<const std::int64_t*>(digests.data.get())[i]};
      if (mask.second >= 0 && (!now.insert(mask).second || last_.contains(mask)) && !repeated)
        repeated = "draw/" + name;
    }
  }
  last_ = std::move(now);
  return repeated;
}

DriftRules::DriftRules(TracePair pair, const Sides& initial, const Sides& first)
    : pair_(pair),
      before_(align(initial)),
      formats_(formats_of(pair_, first)),
      // Initial weights may differ as far as their coarsest format rounds. Master weights may be made from their
      // copies.
      for_judge_{.storage = std::max(
                     {formats_.storage, coarsest(before_.reference, {Kind::Parameter}),
                      coarsest(before_.candidate, {Kind::Parameter}),
                      pair_.declares(declared::kRerun) ? pair_.candidate.setup.formats.storage : formats_.storage}),
                 .arithmetic = formats_.arithmetic},
      tensors_({.formats = formats_,
                .follows = pair_.follows(),
                .inferred_loss = pair_.declares(declared::kInferredLoss),
                .smooth = pair_.declares(declared::kSmooth),
                .few_samples = pair_.declares(declared::kFewSamples),
                .computed_inputs = pair_.declares(declared::kRerun)},
               before_) {
  const Sides shared = shared_by(first, pair_.reference, pair_.candidate);
  gradients_ = has(shared.reference, Kind::Gradient) || has(shared.candidate, Kind::Gradient);
  parameters_ = has(shared.reference, Kind::Parameter);
}

Sides DriftRules::align(const Sides& stored) const { return aligned(stored, pair_.reference, pair_.candidate); }

Comparisons DriftRules::start(const Record& /*reference*/, const Record& /*candidate*/, Formats formats) {
  if (pair_.reference.start == 0 || pair_.follows())
    return compare_initial_states(before_.reference, before_.candidate, formats.storage);
  // Runs that were first recorded late have drifted by then.
  if (std::ranges::any_of(compare_states(before_.reference, before_.candidate, tolerance::initial(formats_.storage)),
                          &Comparison::diverges))
    tensors_.part();
  return {};
}

void DriftRules::add_draws(const Step& step, Comparisons& rows) {
  const auto add = [&](Comparison row) {
    rows.insert(std::ranges::upper_bound(rows, Kind::Draw, {}, &Comparison::kind), std::move(row));
  };
  const bool reference_repeats = repeats_[0].first_in(step.reference).has_value();
  if (const auto key = repeats_[1].first_in(step.candidate); key && !reference_repeats)
    add({.key = *key, .kind = Kind::Draw, .standing = Standing::Differs});
  for (const char* key : {kSharedDraw, kOtherDraw}) {
    if (step.reference.find(key) != nullptr) add({.key = key, .kind = Kind::Draw, .standing = Standing::Differs});
  }
  // The other side must be known to have drawn nothing at all.
  const bool known = pair_.reference.records.contains(Kind::Draw) && pair_.candidate.records.contains(Kind::Draw) &&
                     !pair_.declares(declared::kOwnNoise);
  if (known && has(step.reference, Kind::Draw) != has(step.candidate, Kind::Draw))
    add(compare_states(draws_of(step.reference), draws_of(step.candidate), 0).front());
}

bool DriftRules::overflows_alone(const Comparisons& rows) const {
  const auto outputs = [&](bool identical) {
    return std::ranges::count_if(rows, [&](const Comparison& row) {
      return row.kind == Kind::Output && (row.standing == Standing::Identical) == identical;
    });
  };
  const std::string* plain = pair_.reference.env.find("loss_scale");
  const std::string* fast = pair_.candidate.env.find("loss_scale");
  return !skipped_alone_ && plain != nullptr && fast != nullptr && *plain == *fast && outputs(true) > 0 &&
         outputs(false) == 0 && pair_.reference.precision == pair_.candidate.precision &&
         !pair_.declares(declared::kAnyRowOrder);
}

Rules::Compared DriftRules::step(std::int64_t index, const Step& step, Formats /*formats*/) {
  const std::int64_t file = index - pair_.reference.start;
  Sides after = align({.reference = step.reference, .candidate = step.candidate});
  const std::array skipped{was_skipped(pair_.reference, file, before_.reference, after.reference),
                           was_skipped(pair_.candidate, file, before_.candidate, after.candidate)};
  const std::string why_apart = pair_.why_forward_may_differ(step.reference, step.candidate);
  if (why_apart_.empty()) why_apart_ = why_apart;

  Comparisons rows =
      tensors_.compare(before_, after, {.skipped = skipped[0] || skipped[1], .excused = !why_apart.empty()});
  if (skipped[0]) add_disturbed(before_.reference, after.reference, &Gap::non_finite_in_reference, rows);
  if (skipped[1]) add_disturbed(before_.candidate, after.candidate, &Gap::non_finite_in_candidate, rows);
  if (skipped[1] && !skipped[0] && overflows_alone(rows)) add_overflows(after, rows);
  // Without the parameters, the drift is unknown.
  if ((skipped[0] != skipped[1] || !parameters_) && !pair_.follows()) tensors_.part();
  skipped_alone_ = skipped_alone_ || skipped[0] != skipped[1];
  for (Comparison& row : rows) {
    // Some loops hold the schedule back when a step is skipped.
    if (skipped_alone_ && row.kind == Kind::LearningRate && row.diverges()) row.standing = Standing::Inconclusive;
  }
  add_draws(step, rows);
  for (const Record* side : {&step.reference, &step.candidate})
    std::ranges::copy(compare_replicas(*side, /*with_statistics=*/false), std::back_inserter(rows));
  pair_.excuse_shared_drift(step.reference, step.candidate, rows);

  if (pair_.follows())
    (pair_.candidate.follows ? after.candidate : after.reference) =
        pair_.candidate.follows ? after.reference : after.candidate;
  before_ = std::move(after);
  return {.rows = std::move(rows), .skipped = skipped[0] || skipped[1]};
}

Comparisons DriftRules::evaluation(const Step& step, Formats /*formats*/) {
  return tensors_.compare_evaluation(before_, align({.reference = step.reference, .candidate = step.candidate}),
                                     !why_apart_.empty());
}

void DriftRules::qualify(Judgement& judgement) const {
  const double hidden = sees_parameters() ? tensors_.hidden_share() : 0;
  if ((judgement.verdict == Verdict::Equivalent || judgement.only_open) && hidden > tolerance::drift::kMostHidden) {
    const std::string why = fmt::format(
        "rounding of the parameters could hide {:.0f}% of their updates. A higher learning rate would show them",
        100 * hidden);
    judgement.omissions.push_back({Omission::Updates, "param/*", "the " + why});
    if (!judgement.only_open) withdraw(judgement, Verdict::Inconclusive, "The " + why + ".");
    judgement.only_open = true;
  }
  if (judgement.resolution) judgement.resolution = std::max(*judgement.resolution, hidden);
  if (judgement.verdict != Verdict::Inconclusive) return;
  if (!why_apart_.empty()) {
    judgement.reason += " " + why_apart_;
    judgement.why_open += " " + why_apart_;
  }
  if (why_apart_.empty() || !pair_.follows()) judgement.remedy = pair_.how_to_settle(judgement.precision);
}

}  // namespace lockstep
