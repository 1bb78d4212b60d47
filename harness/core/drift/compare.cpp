#include "harness/core/drift/compare.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "harness/core/drift/alignment.hpp"
#include "harness/core/drift/conclusion.hpp"
#include "harness/core/drift/tensor_rules.hpp"
#include "harness/core/judge/margins.hpp"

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

/// Finds dropout masks that a run uses twice.
class Repeats {
 public:
  std::optional<std::string> first_in(const Record& record) {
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

 private:
  std::set<std::pair<std::string, std::int64_t>> last_;
};

class Comparer {
 public:
  Comparer(const Trace& reference, const Trace& candidate, const CompareOptions& options)
      : reference_(&reference),
        candidate_(&candidate),
        options_(&options),
        pair_{.reference = reference.header(), .candidate = candidate.header()} {
    refuse_mismatch();
    // A bad file is refused before any work, and even if the runs part before they get to it.
    for (const Trace* trace : {reference_, candidate_}) {
      for (std::int64_t step = 0; step < trace->header().steps; ++step) trace->verify(step);
    }
  }

  CaseResult run() {
    const Sides initial = read(-1);
    Sides stored = read(0);
    const Sides first = aligned(stored, pair_.reference, pair_.candidate);
    Sides before = aligned(initial, pair_.reference, pair_.candidate);
    refuse_strangers(first);
    const Formats formats = formats_of(stored);
    const bool gradients = has(first.reference, Kind::Gradient) || has(first.candidate, Kind::Gradient);
    const bool parameters = has(first.reference, Kind::Parameter);
    // Initial weights may differ as far as their coarsest format rounds.
    const Formats for_judge{
        .storage = std::max(formats.storage, std::max(coarsest(before.reference, {Kind::Parameter}),
                                                      coarsest(before.candidate, {Kind::Parameter}))),
        .arithmetic = formats.arithmetic};
    Judge judge(
        "traces", for_judge,
        {.overrides = options_->overrides, .gradients_seen = gradients || !parameters, .updates_seen = parameters});
    TensorRules rules({.formats = formats,
                       .follows = pair_.follows(),
                       .inferred_loss = pair_.declares(declared::kInferredLoss),
                       .smooth = pair_.declares(declared::kSmooth),
                       .few_samples = pair_.declares(declared::kFewSamples)},
                      before);

    // Runs that were first recorded late have drifted by then, unless one took the other's state.
    if (start() == 0 || pair_.follows()) {
      judge.start(before.reference, before.candidate);
    } else if (std::ranges::any_of(
                   compare_states(before.reference, before.candidate, tolerance::initial(formats.storage)),
                   &Comparison::parts)) {
      rules.part();
    }
    for (std::int64_t step = 0; step < pair_.steps() && !judge.done(); ++step) {
      options_->progress(fmt::format("comparing step {} of {}", step + 1, pair_.steps()));
      if (step > 0) stored = read(step);
      before = take_step(step, before, stored, rules, judge);
      if (!parameters && !pair_.follows()) rules.part();  // the drift is unknown
    }
    CaseResult result = result_of_traces(pair_, judge.judgement(), rules.hidden_share(), excuse_, options_->strict);
    if (!gradients)
      result.notes.emplace_back(
          "Neither trace has any grad/ key, so no gradient was compared, and the resolution is that of the updates.");
    return result;
  }

 private:
  [[nodiscard]] Sides read(std::int64_t step) const {
    return {.reference = reference_->read(step), .candidate = candidate_->read(step)};
  }
  [[nodiscard]] std::int64_t start() const { return pair_.reference.start; }
  [[nodiscard]] std::string both() const {
    return fmt::format("{} and {}", reference_->folder().string(), candidate_->folder().string());
  }

  void refuse_mismatch() const {
    for (const Trace* trace : {reference_, candidate_}) {
      if (trace->header().steps == 0)
        throw std::runtime_error(
            fmt::format("{}/trace.json lists no step, so there is nothing to compare", trace->folder().string()));
    }
    if (pair_.candidate.start != start()) {
      throw std::runtime_error(fmt::format("{} start at steps {} and {}; record both from the same step", both(),
                                           start(), pair_.candidate.start));
    }
  }

  void refuse_strangers(const Sides& first) const {
    const auto shared = [&](const auto& item) {
      const Kind kind = kind_of(item.first);
      return (kind == Kind::Gradient || kind == Kind::Parameter) && first.candidate.find(item.first) != nullptr;
    };
    if (std::ranges::any_of(first.reference, shared)) return;
    const auto example = [](const Record& record) {
      const auto found =
          std::ranges::find(record, Kind::Parameter, [](const auto& item) { return kind_of(item.first); });
      return found != record.end() ? found->first : "no parameter";
    };
    throw std::runtime_error(fmt::format(
        "{} have nothing in common: no parameter or gradient has the same name in both (one has {}, the other {})",
        both(), example(first.reference), example(first.candidate)));
  }

  [[nodiscard]] Formats formats_of(const Sides& first) const {
    Formats formats;
    for (const auto& [trace, record] : {std::pair{reference_, &first.reference}, {candidate_, &first.candidate}}) {
      const Precision stored = coarsest(*record, {Kind::Output, Kind::Gradient, Kind::Parameter});
      formats.arithmetic = std::max({formats.arithmetic, stored, trace->header().precision.value_or(stored)});
    }
    // A run may be stored in a wider format than it had, so its updates may be no finer than float32. A parameter that
    // is stored in a coarser one answers for that alone.
    formats.storage = std::min(formats.arithmetic, Precision::Float32);
    return formats;
  }

  /// Why the two forward passes may differ; empty if they must not.
  [[nodiscard]] std::string excuse_for(const Sides& stored) const {
    const Comparisons draws = compare_states(draws_of(stored.reference), draws_of(stored.candidate), 0);
    if ((pair_.declares(declared::kOwnNoise) || std::ranges::any_of(draws, &Comparison::parts)) &&
        !pair_.declares(declared::kReplayedNoise)) {
      return pair_.follows()
                 ? "The two runs drew random numbers that could not be replayed. Seed both alike and split their "
                   "batches alike, or switch that noise off."
                 : "The two runs drew their own random numbers in the forward pass.";
    }
    if (pair_.declares(declared::kAmbiguousRows)) {
      return "Some samples have equal inputs, so the follower could not tell whose dropout or batch norm to give them. "
             "Use batches without such twins.";
    }
    if (pair_.declares(declared::kBatchNormPerPiece) && !pair_.declares(declared::kAdoptedBatchNorm) &&
        !options_->strict) {
      return fmt::format(
          "Batch norm saw each replica's or micro-batch's samples alone in one run, and not so in the other.{}",
          pair_.follows() ? " The run that does not split its batch must be the one that follows." : "");
    }
    return "";
  }

  static Record draws_of(const Record& record) {
    Record draws;
    draws.merge(record.under("draw/"), "draw/");
    return draws;
  }

  /// Dropout on one side, where the other is known to have drawn nothing at all.
  [[nodiscard]] std::optional<Comparison> one_sided_dropout(const Sides& stored) const {
    const bool known = pair_.reference.records.contains(Kind::Draw) && pair_.candidate.records.contains(Kind::Draw) &&
                       !pair_.declares(declared::kOwnNoise);
    if (!known || has(stored.reference, Kind::Draw) == has(stored.candidate, Kind::Draw)) return std::nullopt;
    return compare_states(draws_of(stored.reference), draws_of(stored.candidate), 0).front();
  }

  /// Returns the states from which the two sides take the next step.
  Sides take_step(std::int64_t step, const Sides& before, const Sides& stored, TensorRules& rules, Judge& judge) {
    Sides after = aligned(stored, pair_.reference, pair_.candidate);
    const std::array skipped{was_skipped(pair_.reference, step, before.reference, after.reference),
                             was_skipped(pair_.candidate, step, before.candidate, after.candidate)};
    const std::string excuse = excuse_for(stored);
    if (excuse_.empty()) excuse_ = excuse;
    Comparisons rows = rules.compare(before, after, {.skipped = skipped[0] || skipped[1], .excused = !excuse.empty()});

    if (skipped[0]) add_disturbed(before.reference, after.reference, rows);
    if (skipped[1]) add_disturbed(before.candidate, after.candidate, rows);
    if (skipped[0] != skipped[1] && !pair_.follows()) rules.part();
    skipped_alone_ = skipped_alone_ || skipped[0] != skipped[1];
    for (Comparison& row : rows) {
      // Some loops hold the schedule back when a step is skipped.
      if (skipped_alone_ && row.kind == Kind::Rate && row.parts()) row.standing = Standing::Open;
    }
    const bool reference_repeats = repeats_[0].first_in(stored.reference).has_value();
    if (const auto key = repeats_[1].first_in(stored.candidate); key && !reference_repeats) {
      rows.insert(std::ranges::upper_bound(rows, Kind::Draw, {}, &Comparison::kind),
                  {.key = *key, .kind = Kind::Draw, .standing = Standing::Differs});
    }
    if (const auto row = one_sided_dropout(stored))
      rows.insert(std::ranges::upper_bound(rows, Kind::Draw, {}, &Comparison::kind), *row);
    for (const Record* side : {&stored.reference, &stored.candidate})
      std::ranges::copy(compare_replicas(*side, /*with_statistics=*/false), std::back_inserter(rows));
    judge.note_losses(after.reference, after.candidate);
    judge.conclude(start() + step, std::move(rows), skipped[0] || skipped[1]);

    if (!pair_.follows()) return after;
    const Record& leader = pair_.candidate.follows ? after.reference : after.candidate;
    return {.reference = leader, .candidate = leader};
  }

  /// A skipped step must leave no infinity in the parameters or the optimizer.
  static void add_disturbed(const Record& before, const Record& after, Comparisons& rows) {
    for (const auto& [key, array] : after) {
      const Kind kind = kind_of(key);
      if ((kind == Kind::Parameter || kind == Kind::Slot) && before.find(key) != nullptr && is_finite(before[key]) &&
          !is_finite(array)) {
        rows.push_back({.key = key, .kind = kind, .standing = Standing::NonFinite});
      }
    }
  }

  const Trace* reference_;
  const Trace* candidate_;
  const CompareOptions* options_;
  Headers pair_;
  std::array<Repeats, 2> repeats_;
  std::string excuse_;
  bool skipped_alone_ = false;
};

}  // namespace

CaseResult compare_traces(const Trace& reference, const Trace& candidate, const CompareOptions& options) {
  const auto began = std::chrono::steady_clock::now();
  CaseResult result = Comparer(reference, candidate, options).run();
  result.seconds = result.overhead_seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  return result;
}

}  // namespace lockstep
