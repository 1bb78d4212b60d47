#include "harness/core/rules/probed_rules.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <span>

#include "harness/core/judge/margins.hpp"
#include "harness/core/judge/rows.hpp"

namespace lockstep {
namespace {

/// Measures state by its increment. The result refers to `before`.
Measure from(const Record& before) {
  return [&before](const std::string& key, const Array& reference, const Array& candidate) {
    const Array* origin = before.find(key);
    return measure(reference, candidate, origin != nullptr && origin->shape == reference.shape ? origin : nullptr);
  };
}

/// Puts the row on its scale, and returns its noise on that scale.
double rescale(Comparison& row, const Step& step, double typical) {
  const Array* reference = step.reference.find(row.key);
  const Array* probe = step.probe.find(row.key);
  if (reference == nullptr) return 0;
  if (probe == nullptr || probe->shape != reference->shape) return std::numeric_limits<double>::infinity();
  const Gap moved = measure(*reference, *probe);
  double scale = moved.reference();
  // A bias before batch norm has a true gradient of zero, so its own norm is no scale.
  if (row.kind == Kind::Gradient) scale = std::max(scale, typical * std::sqrt(static_cast<double>(moved.elements)));
  scale = std::max(scale, tolerance::kLeastMean * deviation_around(row.key, step.reference));
  if (scale == 0) return moved.relative();
  row.relative = row.gap.distance() / scale;
  return moved.distance() / scale;
}

/// Judges tensors that share their sources of rounding.
void judge_computed(std::span<Comparison> rows, const Step& step, Precision precision, double forward_gap) {
  if (rows.empty()) return;
  const double typical = typical_element(rows);
  std::vector<double> noise;
  for (Comparison& row : rows) noise.push_back(rescale(row, step, typical));

  // One probe can leave a small tensor nearly unmoved by chance, so none counts as quieter than the median.
  std::vector<double> sorted = noise;
  std::ranges::sort(sorted);
  const double median = sorted[sorted.size() / 2];
  const bool chaotic = rows.front().kind == Kind::Gradient && std::ranges::any_of(noise, [](double moved) {
                         return std::isfinite(moved) && moved >= tolerance::kChaos;
                       });

  for (std::size_t i = 0; i < rows.size(); ++i) {
    Comparison& row = rows[i];
    const auto allowed = tolerance::computed(
        row.kind, {.precision = precision, .noise = std::max(noise[i], median), .forward_gap = forward_gap});
    if (allowed) {
      allow(row, step.reference, *allowed);
      if (chaotic && step.last_probe && row.standing == Standing::Differs) row.standing = Standing::Inconclusive;
    } else if ((row.standing == Standing::Identical || row.standing == Standing::Differs) &&
               step.reference[row.key].type != Array::Type::Int64) {
      row.standing = Standing::Unjudged;
      row.allowance = std::isfinite(noise[i]) ? tolerance::kCoarseMargin * std::max(noise[i], median) : 0;
    }
  }
}

/// A term that is a mean over the batch falls to the samples in other shares when the batch is split.
void excuse_shares_of_the_loss(Comparisons& rows) {
  const auto shares = std::ranges::find(rows, std::string_view(kSampleLoss), &Comparison::key);
  if (shares == rows.end() || shares->standing != Standing::Differs) return;
  const auto is_settled = [&](const Comparison& row) { return &row == &*shares || row.standing <= Standing::Agrees; };
  if (!rows_of(rows, Kind::Gradient, Kind::Gradient).empty() &&
      std::ranges::all_of(rows_of(rows, Kind::Output, Kind::GradientNorm), is_settled))
    shares->standing = Standing::Unjudged;
}

Comparisons compare_step(const Step& step, Formats formats) {
  Comparisons rows = pair_up(step.reference, step.candidate, from(step.before));

  double forward_gap = 0;
  double forward_noise = eps(formats.arithmetic);
  for (const Comparison& row : rows_of(rows, Kind::Output, Kind::Output)) {
    forward_gap = std::max(forward_gap, row.relative);
    Comparison scratch = row;
    forward_noise = std::max(forward_noise, rescale(scratch, step, 0));
  }
  // Otherwise a worse forward pass would hide a worse gradient.
  forward_gap = std::min(forward_gap, forward_noise);
  for (const auto& [first, last] : {std::pair{Kind::Output, Kind::Loss},
                                    {Kind::Gradient, Kind::GradientNorm},
                                    {Kind::Buffer, Kind::Buffer},
                                    {Kind::Evaluation, Kind::Evaluation}}) {
    judge_computed(rows_of(rows, first, last), step, formats.arithmetic, forward_gap);
  }

  const std::set<std::string> unused = equate_zeros_with_none(rows_of(rows, Kind::Gradient, Kind::Gradient));
  excuse_shares_of_the_loss(rows);
  for (Comparison& row : rows) {
    if (tolerance::is_measured(row.kind)) continue;
    const Array* before = step.before.find(row.key);
    const Array* after = step.reference.find(row.key);
    row.resized = before != nullptr && after != nullptr && before->shape != after->shape;
    if (row.kind == Kind::LearningRate) allow(row, step.reference, tolerance::rate(formats.storage));
    if (is_updated(row.kind) && row.standing == Standing::Differs) {
      allow(row, step.reference,
            tolerance::update(formats.storage, row.gap, formats.memory) / row.gap.distance() * row.relative);
    }
    // Zeros come with optimizer state, which is harmless for as long as the parameter agrees.
    if (row.kind == Kind::OptimizerState && row.diverges() && unused.contains(Key::parse(row.key).name)) {
      row.standing = Standing::Agrees;
    }
  }
  return rows;
}

}  // namespace

Comparisons ProbedRules::start(const Record& reference, const Record& candidate, Formats formats) {
  return compare_initial_states(reference, candidate, formats.storage);
}

Rules::Compared ProbedRules::step(std::int64_t /*index*/, const Step& step, Formats formats) {
  Comparisons rows = compare_step(step, formats);
  const auto backward = [](const Comparison& row) {
    return row.kind == Kind::Gradient || row.kind == Kind::GradientNorm;
  };
  const auto overflowed = [](const Comparison& row) {
    return row.kind == Kind::Gradient && row.standing == Standing::NonFinite;
  };
  const bool skipped = step.may_overflow && std::ranges::any_of(rows, overflowed);
  if (skipped) std::erase_if(rows, backward);
  std::ranges::copy(compare_replicas(step.candidate, !statistics_per_replica_), std::back_inserter(rows));
  return {.rows = std::move(rows), .skipped = skipped};
}

Comparisons ProbedRules::evaluation(const Step& step, Formats formats) { return compare_step(step, formats); }

}  // namespace lockstep
