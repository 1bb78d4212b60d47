#include "harness/core/judge/diagnosis.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "harness/core/judge/advice.hpp"
#include "harness/core/judge/margins.hpp"
#include "harness/core/judge/name_pattern.hpp"

namespace lockstep {
namespace {

template <class Test>
Comparisons where(const Comparisons& rows, const Test& test) {
  Comparisons found;
  std::ranges::copy_if(rows, std::back_inserter(found), test);
  return found;
}

Comparisons of_kind(const Comparisons& rows, Kind kind) {
  return where(rows, [kind](const Comparison& row) { return row.kind == kind; });
}

Comparisons diverging(const Comparisons& rows, Kind kind) {
  return where(rows, [kind](const Comparison& row) { return row.kind == kind && row.diverges(); });
}

Comparisons standing(const Comparisons& rows, Standing standing) {
  return where(rows, [standing](const Comparison& row) { return row.standing == standing; });
}

Gap total(const Comparisons& rows) {
  Gap sum;
  for (const Comparison& row : rows) sum += row.gap;
  return sum;
}

std::string names(const Comparisons& chosen, const Comparisons& all) {
  const auto list = [](const Comparisons& rows) {
    std::vector<std::string> found;
    for (const Comparison& row : rows) found.push_back(row.key.substr(row.key.find('/') + 1));
    return found;
  };
  return describe_names(list(chosen), list(all));
}

/// The candidate left it as it was, and the reference did not.
bool stood_still(const Comparison& row) {
  return row.standing == Standing::OnlyInReference ||
         (row.standing == Standing::Differs && row.gap.candidate_squares == 0);
}

std::string describe(const Comparison& row) {
  switch (row.standing) {
    case Standing::OnlyInReference:
      if (row.kind == Kind::Draw) return "The reference applies dropout, and the candidate none. Is it in eval mode?";
      return fmt::format("{} is missing.", row.key);
    case Standing::OnlyInCandidate:
      if (row.kind == Kind::Draw) return "The candidate applies dropout, and the reference none.";
      return fmt::format("{} should not be there.", row.key);
    case Standing::Reshaped:
      return fmt::format("{} has another shape.", row.key);
    case Standing::NonFinite:
      if (row.gap.non_finite_in_reference > 0 && row.gap.non_finite_in_candidate > 0)
        return fmt::format("{} has NaN or infinity on both sides, but not alike.", row.key);
      return fmt::format("{} has NaN or infinity in the {} only.", row.key,
                         row.gap.non_finite_in_reference > 0 ? "reference" : "candidate");
    default:
      if (row.key == kSharedDraw)
        return "The candidate draws once for samples or members that each get their own numbers in the reference.";
      if (row.key == kOtherDraw) return "The two sides draw with another probability, rate or range.";
      if (row.kind == Kind::Draw)
        return fmt::format("{} is the same mask on two replicas, micro-batches or steps.", row.key);
      if (row.kind == Kind::Noise) return fmt::format("{} is another draw.", row.key);
      if (row.allowance == 0) return fmt::format("{} differs by {:.2g}, and should be equal.", row.key, row.relative);
      return fmt::format("{} differs by {:.2g}, where rounding explains {:.1g}.", row.key, row.relative, row.allowance);
  }
}

std::string phase_of(Kind kind) {
  if (kind == Kind::Input) return "in the batch";
  if (kind <= Kind::Loss) return "in the forward pass";
  if (kind <= Kind::GradientNorm) return "in the backward pass";
  if (kind <= Kind::Parameter) return "in the update";
  if (kind == Kind::Evaluation) return "in the evaluation after it";
  if (kind == Kind::Export) return "in the weights that a user would save";
  return "in the state after it";
}

/// What agrees before the phase of `kind`.
std::optional<std::string> agreement_before(const Comparisons& rows, Kind kind) {
  if (kind == Kind::Input || kind >= Kind::Evaluation) return std::nullopt;
  if (kind <= Kind::Output) return "The state and the inputs agree.";
  if (std::ranges::any_of(
          rows, [&](const Comparison& row) { return row.kind < kind && row.standing == Standing::Inconclusive; }))
    return std::nullopt;
  double worst = 0;
  for (const Comparison& row : rows) {
    const bool earlier = row.kind < kind && row.kind <= Kind::Gradient;
    if (earlier && row.standing == Standing::Agrees) worst = std::max(worst, row.relative);
  }
  const auto seen = [&](Kind wanted) {
    return std::ranges::any_of(
        rows, [&](const Comparison& row) { return row.kind == wanted && row.standing <= Standing::Agrees; });
  };
  if (!seen(Kind::Output)) return std::nullopt;
  const char* what = "Inputs, outputs, loss and gradients";
  if (kind <= Kind::Gradient)
    what = kind == Kind::Loss || !seen(Kind::Loss) ? "Inputs and outputs" : "Inputs, outputs and loss";
  return worst == 0 ? fmt::format("{} are bit-equal.", what) : fmt::format("{} agree to {:.0e}.", what, worst);
}

Finding blame(Cause cause, const Comparison& row) {
  return {.tensor = row.key,
          .cause = cause,
          .evidence = {describe(row)},
          .error = row.standing == Standing::NonFinite ? INFINITY : row.relative};
}

Finding missing_gradient(const Comparisons& missing, const Comparisons& gradients, std::size_t parameters) {
  Finding finding{.tensor = missing.front().key, .cause = Cause::MissingGradient};
  finding.evidence = {
      fmt::format("{} of {} parameters got no gradient: {}.", missing.size(), std::max(parameters, gradients.size()),
                  names(missing, gradients)),
      fmt::format("The reference gives them one (norm {:.2g}), so they will never train.", total(missing).reference())};
  return finding;
}

/// One wrong gradient changes the norm, and clipping then scales all of them. This is that scale, over the reference's.
double clipping_ratio(const Comparisons& gradients, const Comparisons& norm) {
  if (norm.empty()) return 1;
  const Gap whole = total(gradients);
  const double ratio =
      whole.candidate() / norm.front().gap.candidate() * norm.front().gap.reference() / whole.reference();
  return std::isnormal(ratio) ? ratio : 1;
}

bool parts_beyond(const Comparison& row, double ratio) {
  const Gap& gap = row.gap;
  const double rest =
      gap.difference_squares - ((ratio - 1) * ((2 * gap.along) - ((ratio - 1) * gap.reference_squares)));
  return row.standing != Standing::Differs ||
         std::sqrt(std::max(rest, 0.0)) > gap.distance() * ((row.allowance / row.relative) + tolerance::kCancellation);
}

Finding diagnose_gradients(const Comparisons& rows) {
  const Comparisons gradients = of_kind(rows, Kind::Gradient);
  Comparisons wrong = diverging(rows, Kind::Gradient);
  if (const Comparisons missing = standing(wrong, Standing::OnlyInReference); !missing.empty()) {
    return missing_gradient(missing, gradients, of_kind(rows, Kind::Parameter).size());
  }
  if (const Comparisons extra = standing(wrong, Standing::OnlyInCandidate); !extra.empty()) {
    return {.tensor = extra.front().key,
            .cause = Cause::MissingGradient,
            .evidence = {fmt::format("{} parameters have a gradient, and none in the reference: {}.", extra.size(),
                                     names(extra, gradients))},
            .advice = "Look for a frozen parameter that a copy made trainable, or a stop-gradient that was lost."};
  }

  const Comparisons norm = diverging(rows, Kind::GradientNorm);
  const bool clipped_away =
      !norm.empty() &&
      (wrong.empty() ||
       (total(wrong).factor() && total(wrong).relative() < norm.front().relative * tolerance::kLeftByClipping));
  double clipping = clipped_away ? 1 : clipping_ratio(gradients, norm);
  if (Comparisons before = where(wrong, [&](const Comparison& row) { return parts_beyond(row, clipping); });
      before.empty()) {
    clipping = 1;  // the clipping itself is what is wrong
  } else {
    wrong = std::move(before);
  }
  const Comparisons& shown = clipped_away ? norm : wrong;
  Finding finding = blame(Cause::GradientDiffers, shown.front());
  if (auto factor = total(shown).factor()) {
    *factor /= clipping;
    finding.cause = Cause::GradientScale;
    finding.factor = factor;
    finding.evidence.push_back(
        clipped_away ? fmt::format("Before clipping, the gradient's norm is {:.9g} times the reference's.", *factor)
                     : fmt::format("{} of {} gradients point the right way, at {:.9g} times the norm: {}.",
                                   wrong.size(), gradients.size(), *factor, names(wrong, gradients)));
  } else if (!wrong.empty()) {
    finding.evidence.push_back(fmt::format("{} of {} gradients differ, and not by one common factor: {}.", wrong.size(),
                                           gradients.size(), names(wrong, gradients)));
  }
  if (std::abs(clipping - 1) > 1e-6)
    finding.evidence.push_back(
        fmt::format("That is before clipping, which puts them all off by a further factor of {:.3g}.", clipping));
  return finding;
}

Finding diagnose_forward(const Comparisons& rows, const Comparison& first) {
  Finding finding = blame(Cause::ForwardDiffers, first);
  if (first.kind == Kind::Loss) {
    if (!of_kind(rows, Kind::Output).empty()) {
      finding.advice = fmt::format(
          "The model's outputs agree, so look at the loss: its targets, masks and terms, and the count that it is "
          "averaged over. {}",
          kMeanOfMeans);
    }
    if (diverging(rows, Kind::Gradient).empty() && diverging(rows, Kind::GradientNorm).empty()) return finding;
    Finding backward = diagnose_gradients(rows);
    if (backward.cause != Cause::GradientScale) {
      finding.evidence.insert(finding.evidence.end(), backward.evidence.begin() + 1, backward.evidence.end());
      return finding;
    }
    backward.tensor = finding.tensor;
    backward.evidence.front() = finding.evidence.front();
    return backward;
  }

  // Any wrong layer moves the statistics of the layers after it. They are the cause themselves only where the very
  // first ones part, or where they stand still.
  const Comparisons statistics =
      where(rows, [](const Comparison& row) { return row.kind == Kind::Buffer && is_statistic(row.key); });
  const auto moved =
      std::ranges::find_if(statistics, [](const Comparison& row) { return row.standing >= Standing::Inconclusive; });
  if (moved == statistics.end()) return finding;
  const auto layer = [](const Comparison& row) { return row.key.substr(0, row.key.rfind('.')); };
  if (layer(*moved) == layer(statistics.front()) || stood_still(*moved)) {
    finding.cause = Cause::BatchStatistics;
    finding.evidence.push_back(describe(*moved));
  } else {
    finding.evidence.push_back(
        fmt::format("Normalisation statistics agree up to {}, so the fault lies shortly before it.", layer(*moved)));
  }
  return finding;
}

Finding diagnose_update(const Comparisons& rows) {
  const Comparisons parameters = of_kind(rows, Kind::Parameter);
  const Comparisons wrong = diverging(rows, Kind::Parameter);
  const auto is_idle = [&](const Comparison& row) {
    const std::string gradient = "grad/" + Key::parse(row.key).name;
    const auto found = std::ranges::find(rows, gradient, &Comparison::key);
    return found != rows.end() && found->gap.reference_squares + found->gap.candidate_squares == 0 &&
           row.standing == Standing::Differs && std::min(row.gap.reference(), row.gap.candidate()) == 0;
  };
  if (std::ranges::all_of(wrong, is_idle)) {
    const bool skips = stood_still(wrong.front());
    return {
        .tensor = wrong.front().key,
        .cause = skips ? Cause::NoUpdate : Cause::UpdateDiffers,
        .evidence = {fmt::format("{} of {} parameters were idle in this step: {}.", wrong.size(), parameters.size(),
                                 names(wrong, parameters)),
                     fmt::format("The {} gives them a gradient of zeros, and the {} none. Weight decay and momentum "
                                 "act on a zero gradient, and skip an absent one.",
                                 skips ? "reference" : "candidate", skips ? "candidate" : "reference")},
        .advice =
            "Treat idle parameters, such as experts without a token, alike on both sides: give them zeros, or "
            "set their gradients to None."};
  }
  if (const Comparisons still = where(wrong, stood_still); !still.empty()) {
    return {.tensor = still.front().key,
            .cause = Cause::NoUpdate,
            .evidence = {fmt::format("{} of {} parameters have a gradient and did not move: {}.", still.size(),
                                     parameters.size(), names(still, parameters))}};
  }
  for (const Comparison& slot : diverging(rows, Kind::OptimizerState)) {
    if (!slot.key.ends_with("/step") || slot.standing != Standing::Differs) continue;
    return {.tensor = wrong.front().key,
            .cause = Cause::StaleState,
            .evidence = {describe(wrong.front()),
                         fmt::format("The optimizers have counted other numbers of steps in {}.", slot.key)}};
  }
  Finding finding = blame(Cause::UpdateDiffers, wrong.front());
  if (total(wrong).reference_squares == 0 && wrong.front().standing == Standing::Differs) {
    finding.evidence = {fmt::format("{} of {} parameters moved, and stayed as they were in the reference: {}.",
                                    wrong.size(), parameters.size(), names(wrong, parameters))};
    return finding;
  }
  finding.factor = total(wrong).factor();
  if (finding.factor) finding.cause = Cause::UpdateScale;
  finding.evidence.push_back(fmt::format(
      "From the same gradients, {} of {} parameters moved {}: {}.", wrong.size(), parameters.size(),
      finding.factor ? fmt::format("{:.9g} times as far", *finding.factor) : "another way", names(wrong, parameters)));
  return finding;
}

Finding diagnose_state(Cause cause, const Comparison& first) {
  Finding finding = blame(cause, first);
  if (stood_still(first)) {
    finding.evidence = {fmt::format("{} stayed as it was, while the reference updated it.", first.key)};
  } else if (const auto factor = first.gap.factor()) {
    finding.evidence.push_back(fmt::format("It moved {:.6g} times as far as the reference's.", *factor));
  }
  return finding;
}

Finding diagnose_phase(const Comparisons& rows, const Comparison& first) {
  if (const Comparisons broken = standing(of_kind(rows, first.kind), Standing::NonFinite); !broken.empty()) {
    return blame(Cause::NonFinite, broken.front());
  }
  switch (first.kind) {
    case Kind::Input:
      return blame(Cause::InputsDiffer, first);
    case Kind::Noise:
      if (first.standing != Standing::Reshaped) return blame(Cause::RandomStream, first);
      return {
          .tensor = first.key,
          .cause = Cause::ForwardDiffers,
          .evidence = {"Another number of samples went through the forward pass."},
          .advice = "Look for a part of the batch that is dropped or taken twice, such as a short last micro-batch."};
    case Kind::Draw:
      return blame(Cause::RandomStream, first);
    case Kind::Output:
    case Kind::Loss:
      return diagnose_forward(rows, first);
    case Kind::Gradient:
    case Kind::GradientNorm:
      return diagnose_gradients(rows);
    case Kind::LearningRate: {
      Finding finding = blame(Cause::LearningRate, first);
      const double root = std::sqrt(static_cast<double>(std::max<std::size_t>(first.gap.elements, 1)));
      finding.evidence.push_back(fmt::format("The learning rate is {:.9g}, and {:.9g} in the reference{}.",
                                             first.gap.candidate() / root, first.gap.reference() / root,
                                             root > 1 ? ", as the root mean square over the parameter groups" : ""));
      return finding;
    }
    case Kind::Parameter:
      return diagnose_update(rows);
    case Kind::Buffer:
      return diagnose_state(is_statistic(first.key) ? Cause::BatchStatistics : Cause::StaleState, first);
    case Kind::OptimizerState:
      return diagnose_state(
          stood_still(first) || first.key.ends_with("/step") ? Cause::StaleState : Cause::UpdateDiffers, first);
    case Kind::Ema:
      return diagnose_state(Cause::StaleState, first);
    case Kind::Evaluation: {
      const Comparisons exported = diverging(rows, Kind::Export);
      return exported.empty() ? blame(Cause::ForwardDiffers, first) : diagnose_phase(rows, exported.front());
    }
    case Kind::Export: {
      Finding finding = blame(Cause::StaleState, first);
      finding.advice = "Training updates a copy of the weights. Write it back to the modules before saving them.";
      return finding;
    }
    case Kind::Replica:
      return blame(Cause::ReplicasDiffer, first);
    case Kind::Cut:
      break;
  }
  return blame(Cause::Unknown, first);
}

}  // namespace

std::optional<Finding> diagnose_step(const Comparisons& rows, Surroundings surroundings) {
  const auto first = std::ranges::find_if(rows, &Comparison::diverges);
  if (first == rows.end()) return std::nullopt;

  Finding finding = diagnose_phase(rows, *first);
  // After equal forward passes, replicas that disagree with each other explain a disagreement with the reference.
  const Comparisons replicas = diverging(rows, Kind::Replica);
  if (!replicas.empty() && (finding.cause == Cause::GradientDiffers || finding.cause == Cause::GradientScale ||
                            finding.cause == Cause::UpdateDiffers)) {
    finding.cause = Cause::ReplicasDiffer;
    finding.factor.reset();
    finding.evidence.push_back("The replicas also differ from each other: " + describe(replicas.front()));
  }
  finding.phase = phase_of(first->kind);
  if (const auto agreement = agreement_before(rows, first->kind)) {
    finding.evidence.insert(finding.evidence.begin(), *agreement);
  }
  if (finding.advice.empty()) finding.advice = advice_for(finding.cause, rows, surroundings);
  return finding;
}

std::optional<Finding> diagnose_as(Cause cause, const std::string& phase, const std::string& claim,
                                   const Comparisons& rows) {
  const Comparisons wrong = where(rows, &Comparison::diverges);
  if (wrong.empty()) return std::nullopt;
  return Finding{
      .tensor = wrong.front().key,
      .phase = phase,
      .cause = cause,
      .evidence = {fmt::format("{} in {} of {} tensors.", claim, wrong.size(), rows.size()), describe(wrong.front())},
      .advice = std::string(advice_for(cause))};
}

}  // namespace lockstep
