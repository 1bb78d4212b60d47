#include "harness/core/calls/call_rules.hpp"

#include <fmt/format.h>

#include "harness/core/judge/margins.hpp"
#include "harness/core/rules/layer_rules.hpp"
#include "harness/core/rules/other_quantities.hpp"
#include "harness/core/system/shell.hpp"

namespace lockstep {
namespace {

namespace bounds = tolerance::layers;

double distance_of(const Location::Element& element) { return std::abs(element.value - element.expected); }

/// A norm over a million elements hides a wrong one, such as the last of a partial block.
void look_at_the_worst_element(LayerRow& row, const CallTrial& trial) {
  const std::optional<Triple> triple = triple_of(trial.step(), row.depth.key);
  if (!triple || row.elements < bounds::kFewElements) return;
  const Location::Element worst = worst_element({&*triple, 1});
  const double size =
      std::abs(worst.expected) + (tolerance::calls::kLargeElement * row.scale / std::sqrt(row.elements));
  const double least = bounds::kFloor * bounds::unit(trial.format) * size;
  if (distance_of(worst) <= least) return;
  const Triple plain{triple->truth, triple->own, triple->own};
  const double own = distance_of(worst_element({&plain, 1}));
  const double allowed = std::max(
      least, tolerance::calls::kWorstElement * bounds::margin(trial.format, static_cast<double>(row.elements)) * own);
  if (!(distance_of(worst) > allowed)) return;
  const double scale = std::max(std::abs(worst.expected), row.scale / std::sqrt(row.elements));
  row.depth.error = distance_of(worst) / scale;
  row.depth.reference_error = own / scale;
  row.depth.allowance = allowed / scale;
  row.state = LayerRow::State::Diverges;
  row.worst = worst;
  row.where = " in its worst element";
}

const LayerRow* row_like(const LayerRow& row, const LayerRows& others) {
  const auto found = std::ranges::find(others, row.depth.key, [](const LayerRow& other) { return other.depth.key; });
  return found != others.end() ? &*found : nullptr;
}

/// Those that are `suspect` give way to their rows in another trial, if there is any such row.
void settle(LayerRows& rows, const auto& suspect, const auto& other_rows) {
  if (std::ranges::none_of(rows, suspect)) return;
  try {
    const LayerRows others = other_rows();
    for (LayerRow& row : rows) {
      if (const LayerRow* other = row_like(row, others); other != nullptr && suspect(row)) row = *other;
    }
  } catch (const Refusal&) {  // NOLINT(bugprone-empty-catch): the suspicion stands
  }
}

}  // namespace

LayerRows CallRules::rows_of(const CallInput& input, const CallTrial& trial) const {
  std::vector<UserTolerance> tolerances = tolerances_;
  if (input.is_rescaled()) tolerances.push_back({"*", tolerance::calls::gross(trial.format)});
  const std::vector<std::string> arguments = trial.facts.at("arguments");
  LayerRows rows = compare_layers(trial.step(), trial.format, tolerances);
  // The contract has answered for a tensor that one side lacks.
  std::erase_if(rows, [](const LayerRow& row) { return row.kind != Kind::Cut && row.elements == 0; });
  // Large values saturate, and leave so little of a gradient that its error says nothing.
  if (input.kind == CallInput::Kind::Larger)
    std::erase_if(rows, [](const LayerRow& row) { return row.backward && std::isfinite(row.depth.error); });
  const bool has_cuts = std::ranges::any_of(rows, [](const LayerRow& row) { return row.kind == Kind::Cut; });
  for (LayerRow& row : rows) {
    if (row.kind == Kind::Gradient && (!has_cuts || std::ranges::count(arguments, Key::parse(row.depth.key).name) > 0))
      row.layer.clear();
    const bool is_tolerated =
        std::ranges::any_of(tolerances, [&](const UserTolerance& given) { return matches(given.keys, row.depth.key); });
    const bool may_flip = has_cuts && (row.backward ? trial.decisions.slopes : trial.decisions.routes);
    if (row.kind != Kind::Cut && row.state == LayerRow::State::Agrees && row.apart > 0 && !is_tolerated && !may_flip)
      look_at_the_worst_element(row, trial);
  }
  return rows;
}

CallRows CallRules::of_whole(const CallInput& input, const CallTrial& trial) const {
  CallRows found{.rows = rows_of(input, trial)};
  LayerRows& rows = found.rows;
  const Precision format = trial.format;
  std::erase_if(rows, [&](const LayerRow& row) {
    if (!input.is_rescaled() || row.depth.reference_error <= tolerance::calls::gross(format)) return false;
    found.omissions.push_back({Omission::Inputs, input.words, "the reference is not accurate there itself"});
    return true;
  });

  // Where the reference's own error is no measure of what rounding can do, that of its arguments is.
  const bool own_is_no_measure =
      input.is_rescaled() || trial.decisions.routes || format == Precision::Float64 || !trial.facts.at("has_float64");
  const auto may_be_magnified = [&](const LayerRow& row) {
    // A backward pass may start from the rounded output, where the plain code has kept more.
    const bool from_the_output =
        row.backward && !row.factor && row.depth.error <= tolerance::calls::kFromTheOutput * bounds::unit(format);
    return row.diverges() && std::isfinite(row.depth.error) && (own_is_no_measure || from_the_output);
  };
  settle(rows, may_be_magnified, [&] { return rows_of(input, caller_->jittered(input)); });
  const auto is_unsteady = [&](const LayerRow& row) {
    return row.elements < bounds::kFewElements && std::isfinite(row.depth.error) && !input.is_rescaled() &&
           row.apart > 0 && row.depth.error > bounds::kFloor * bounds::unit(format);
  };
  settle(rows, is_unsteady, [&] { return rows_of(input, caller_->pooled(input)); });

  // A defect comes back on other values, and a flipped decision does not.
  const auto may_have_flipped = [&](const LayerRow& row) {
    return row.diverges() && !row.factor && (row.backward ? trial.decisions.slopes : trial.decisions.routes) &&
           (row.where.empty() ? row.depth.error <= tolerance::drift::usual_jump(format, 0)
                              : std::isfinite(row.depth.error));
  };
  const LayerRows at_first = rows;
  for (int draw = 1; draw <= tolerance::calls::kRedraws; ++draw) {
    settle(rows, may_have_flipped, [&] {
      LayerRows others = rows_of(input, caller_->whole(input.redrawn(draw)));
      std::erase_if(others, [&](const LayerRow& other) {
        const LayerRow* first = row_like(other, rows);
        return other.diverges() || first == nullptr || !may_have_flipped(*first);
      });
      for (const LayerRow& other : others) {
        found.omissions.push_back({Omission::Flips, other.depth.key,
                                   "that differed once and not on other values, as where rounding flips a decision"});
      }
      return others;
    });
  }
  // But it does come back on the same values, unlike the error of a first call that tunes or sets up.
  const auto was_excused = [&](const LayerRow& row) {
    return !row.backward && !row.diverges() && row_like(row, at_first)->diverges();
  };
  if (input.kind == CallInput::Kind::Given) {
    settle(rows, was_excused, [&] {
      const LayerRows again = rows_of(input, caller_->whole(input));
      LayerRows once = at_first;
      std::erase_if(once, [&](const LayerRow& row) {
        const LayerRow* other = row_like(row, again);
        return other == nullptr || other->diverges();
      });
      return once;
    });
  }
  return found;
}

LayerRows CallRules::of_layers(const CallInput& input, const CallTrial& trial) const {
  LayerRows rows = rows_of(input, trial);
  if (std::ranges::none_of(rows, &LayerRow::diverges)) return rows;
  return without_other_quantities(rows, rows_of(input, caller_->by_layers(input, bounds::reach(trial.format))));
}

}  // namespace lockstep
