#include "harness/core/rules/rounded_updates.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "harness/core/judge/margins.hpp"
#include "harness/core/system/wording.hpp"
#include "harness/core/trace/held.hpp"

namespace lockstep {
namespace {

int least_exponent(Precision format) { return format == Precision::Float16 ? -14 : -126; }

/// The distance between two numbers of the format, at this size.
double spacing_at(double value, Precision format) {
  const int least = least_exponent(format);
  return std::ldexp(eps(format), value == 0 ? least : std::max(std::ilogb(value), least));
}

}  // namespace

Increments measure_increments(const Array* before, const Array& truth, const Array& own, const Array& candidate) {
  if (const Operands all{&truth, &own, &candidate, before}; are_held(all)) {
    const std::vector<double> sums =
        reduce("rounded_update", all,
               {{"eps", eps(candidate.precision())}, {"least_exponent", least_exponent(candidate.precision())}});
    return {
        .errors = {sums.at(0), sums.at(1), sums.at(2), sums.at(3), sums.at(4), static_cast<std::size_t>(sums.at(5))},
        .spacing_squares = sums.at(6),
        .scatter = sums.at(7),
        .moved = sums.at(8) > 0};
  }
  Increments sums;
  const std::size_t size = truth.size();
  for (std::size_t i = 0; i < size; ++i) {
    const double origin = before != nullptr ? before->element(i) : 0;
    const double t = truth.element(i);
    const double o = own.element(i) - t;
    const double c = candidate.element(i) - t;
    const double step = t - origin;
    if (!std::isfinite(o + c + step)) continue;
    const double spacing = spacing_at(std::max(std::abs(t), std::abs(origin)), candidate.precision());
    sums.errors += {step * step, o * o, c * c, o * step, c * step, 1};
    sums.spacing_squares += spacing * spacing;
    sums.scatter += spacing * std::min(std::abs(step), spacing / 4) * step * step;
    sums.moved = sums.moved || candidate.element(i) != origin;
  }
  return sums;
}

namespace {

std::optional<Finding> wrong_update(const std::string& key, const Increments& sums, Precision format) {
  const double step = std::sqrt(sums.errors.truth_squares);
  const double error = std::sqrt(sums.errors.candidate_squares);
  const double allowed = std::max(
      (tolerance::layers::kSpacings * std::sqrt(sums.spacing_squares)) + (tolerance::of_increment(format) * step),
      tolerance::layers::margin(format, static_cast<double>(sums.errors.elements)) / 2 *
          std::sqrt(sums.errors.own_squares));
  if (error <= allowed) return std::nullopt;
  const bool parameter = kind_of(key) == Kind::Parameter;
  Cause cause = kind_of(key) == Kind::Ema ? Cause::StaleState : Cause::UpdateDiffers;
  if (!sums.moved) cause = parameter ? Cause::NoUpdate : Cause::StaleState;
  const double scale = step > 0 ? step : error;
  return Finding{.tensor = key,
                 .phase = parameter ? "in the update" : "in the state after it",
                 .cause = cause,
                 .evidence = {fmt::format("From the same state and gradients, the update of {} is off by {}, where "
                                          "rounding to {} explains {}.",
                                          key, as_share(error / scale), name_of(format), as_share(allowed / scale))},
                 .advice = std::string(advice_for(cause))};
}

}  // namespace

RoundedUpdates judge_rounded_updates(const Record& before, const LayerStep& step, bool lowered) {
  RoundedUpdates found;
  LayerError whole;
  double scatter = 0;
  std::pair<double, std::string> loses_most;
  Precision format{};
  for (const auto& [key, candidate] : step.candidate) {
    const Kind kind = kind_of(key);
    if (!is_state(kind) || kind == Kind::Buffer || candidate.precision() < Precision::Float16) continue;
    const auto like_it = [&](const Record& record) {
      const Array* array = record.find(key);
      return array != nullptr && array->shape == candidate.shape ? array : nullptr;
    };
    const Array* truth = like_it(step.truth);
    const Array* own = like_it(step.own);
    if (truth == nullptr) continue;
    found.judged.insert(key);
    const Increments sums = measure_increments(like_it(before), *truth, own != nullptr ? *own : *truth, candidate);
    if (!found.finding) found.finding = wrong_update(key, sums, candidate.precision());
    if (kind != Kind::Parameter) continue;
    whole += sums.errors;
    scatter += sums.scatter;
    format = candidate.precision();
    loses_most = std::min(loses_most, {sums.errors.candidate_along, key});
    if (!sums.moved && sums.errors.truth_squares > 0) found.stuck.push_back(Key::parse(key).name);
  }
  if (found.finding || whole.truth_squares == 0) return found;

  found.lost = -whole.candidate_bias();
  const double chance = tolerance::layers::kStandardErrors * std::sqrt(scatter) / whole.truth_squares;
  const double lost_plainly = lowered ? 0 : std::max(0.0, -whole.own_bias());
  // Two correct ways to round an update lose different shares, but of one order.
  const double may_lose = (2 * lost_plainly) + tolerance::layers::kMostLost;
  found.sound = found.lost <= may_lose;
  if (found.lost <= may_lose + chance) return found;
  found.finding = {
      .tensor = loses_most.second,
      .phase = "in the update",
      .cause = Cause::NoUpdate,
      .evidence = {fmt::format("From the same state and gradients, {} of the update rounds away in {}. In the "
                               "reference, {:.0f}% does.",
                               as_share(found.lost), name_of(format), 100 * lost_plainly)},
      .advice =
          "The steps are smaller than the spacing of the weights. Keep a float32 copy for the optimizer, or "
          "use Kahan summation or stochastic rounding."};
  return found;
}

}  // namespace lockstep
