// The rules for the state that a step leaves.

#include <algorithm>

#include "harness/core/rules/step_rules.hpp"

namespace lockstep {
namespace {

/// Such a slot is a moving average of gradients or their squares, and cannot jump.
bool is_moment(const std::string& key) {
  return key.ends_with("/momentum_buffer") || key.ends_with("/exp_avg") || key.ends_with("/exp_avg_sq") ||
         key.ends_with("/square_avg");
}

}  // namespace

bool TensorRules::OneStep::stood_still(Comparison& row, double far) const {
  const std::optional<Gap> moved = increments(row.key, *before_, *after_);
  if (!moved) return false;
  row.gap = *moved;
  return std::min(moved->reference(), moved->candidate()) == 0 && moved->distance() > far;
}

void TensorRules::OneStep::judge_buffer(Comparison& row) const {
  if (row.standing != Standing::Differs || is_counter(row.key)) return;
  // A running mean follows the bias before it, which Adam moves by the sign of mere rounding.
  const auto biases = drift_by_size_.find(row.gap.elements);
  const double inherited = (limit::kInheritedMargin * incoming(row.key).distance()) +
                           (biases != drift_by_size_.end() ? biases->second : 0) +
                           (limit::of_deviation(precision_) * deviation_around(row.key, after_->reference));
  const double length = row.gap.distance() / row.relative;
  const double agreement = limit::agreement(precision_, noise()) + (inherited / length);
  const double proof = limit::proof(precision_, noise()) + (inherited / length);
  if (row.relative <= agreement) return settle(row, agreement, proof);
  settle(row, agreement, stood_still(row, agreement * length) ? 0 : proof);
}

void TensorRules::OneStep::judge_optimizer_state(Comparison& row, const std::set<std::string>& unused) const {
  const std::string name = Key::parse(row.key).name;
  // Zeros come with optimizer slots, which are harmless for as long as the parameter agrees.
  if (row.diverges() && (unused.contains(name) || (is_one_sided(row) && row.gap.difference_squares == 0)))
    row.standing = Standing::Agrees;
  if (row.standing != Standing::Differs || is_counter(row.key)) return;

  const Precision format = std::max(storage(), stored_as(row.key));
  const double gradient = found_->gaps.contains("grad/" + name) ? outgoing("grad/" + name).relative() : forward_gap_;
  const double feed = gradient + incoming("param/" + name).relative();
  // Where a gradient is mere rounding, one side's may be any number of times the other's.
  const double length = std::max(row.gap.reference(), row.gap.candidate());
  row.relative = row.gap.distance() / length;
  // A slot may hold gradients that were normalised one by one, so that the smallest count as much as the largest.
  const auto update = found_->updates.find("param/" + name);
  const double spread = update != found_->updates.end()
                            ? std::sqrt(update->second.gradient_gap_squares /
                                        std::max<double>(1, static_cast<double>(update->second.whole.elements)))
                            : 0;
  const Gap earlier = incoming(row.key);
  const double inherited =
      (limit::kInheritedMargin * earlier.distance()) +
      (((limit::kOptimizerStateMargin * feed) + (limit::kFeedMargin * spread)) * (length + earlier.reference()));
  const double agreement = tolerance::of_value(format) + tolerance::of_increment(format) + (inherited / length);
  if (row.relative <= agreement) return settle(row, agreement, kNever);
  const double proof = std::max(limit::kSmoothProof * agreement,
                                limit::jump_proof(format, is_moment(row.key) ? 0 : feed + earlier.relative()));
  settle(row, agreement, stood_still(row, agreement * length) ? 0 : proof);
}

void TensorRules::OneStep::judge_updates() {
  std::unordered_map<std::string, double> feeds;
  std::set<std::string> wrong_slots;
  std::set<std::string> by_adam;
  for (const Comparison& row : of(Kind::OptimizerState)) {
    const std::string name = Key::parse(row.key).name;
    feeds[name] = std::max(feeds[name], incoming(row.key).relative());
    if (row.diverges()) wrong_slots.insert(name);
    if (row.key.ends_with("/exp_avg_sq") && row.standing <= Standing::Agrees) by_adam.insert(name);
  }
  std::vector<Comparison*> suspects;
  double least = 0;
  for (Comparison& row : of(Kind::Parameter)) {
    const auto found = found_->updates.find(row.key);
    if (found == found_->updates.end() || (row.standing != Standing::Identical && row.standing != Standing::Differs))
      continue;
    const Movement& update = found->second;
    const std::string name = Key::parse(row.key).name;
    const Precision format = std::max(storage(), stored_as(row.key));
    const double gradient =
        of(Kind::Gradient).empty() ? std::max(forward_gap_, eps(precision_)) : outgoing("grad/" + name).relative();
    const double feed = std::max({gradient, feeds[name], std::min(incoming(row.key).relative(), eps(format))});
    // Adam and its kin follow smoothly from their moments, and each element's own errors have been allowed for.
    const double proof = by_adam.contains(name) && !of(Kind::Gradient).empty()
                             ? limit::kSmoothProof * limit::least_scale(format, feed)
                             : kNever;
    judge_update(row, update, format, feed,
                 wrong_slots.contains(name) ? 0 : std::min(proof, limit::jump_proof(format, feed)));
    // Where the gradient is mere rounding, the update says nothing of a factor.
    if (update.excess.elements == 0 || row.gap.elements != update.excess.elements ||
        row.gap.relative() <= limit::least_scale(format, feed))
      continue;
    suspects.push_back(&row);
    least = std::max(least, limit::least_scale(format, feed));
  }
  prove_by_factor(suspects, least);
}

void TensorRules::OneStep::judge_update(Comparison& row, const Movement& update, Precision format, double feed,
                                        double proof) const {
  const Gap& whole = update.whole;
  const double length = std::max(whole.reference(), whole.candidate());
  const bool frozen = whole.candidate() == 0 && !found_->gaps.contains("grad/" + Key::parse(row.key).name) &&
                      std::ranges::count(rows_, Kind::Gradient, &Comparison::kind) > 0;
  if (!frozen) rules_->updates_ += whole;
  const double rounding = tolerance::of_value(format) * std::sqrt(whole.origin_squares);
  // A few last bits that one side rounds away are no standstill.
  const bool still =
      std::min(whole.reference(), whole.candidate()) == 0 && update.excess.distance() > length / 2 && feed < 0.5;
  // An error in the optimizer state excuses an update, unless that state diverges itself.
  const bool all = still || (proof == 0 && whole.distance() > rounding + incoming(row.key).distance());
  const double apart = row.gap.difference_squares;
  row.gap = all || update.excess.elements == 0 ? whole : update.excess;
  row.gap.candidate_squares = whole.candidate_squares;
  row.gap.difference_squares = row.gap.difference_squares > 0 ? row.gap.difference_squares : apart;
  row.relative = length > 0 ? (all ? whole : update.excess).distance() / length : 0;
  if (row.standing == Standing::Identical && update.excess.elements == 0) {
    row.allowance = limit::agreement(format, eps(format));
  } else {
    settle(row, all ? 0 : limit::agreement(format, eps(format) + feed), all ? 0 : proof);
  }
}

void TensorRules::OneStep::judge_average(Comparison& row) const {
  if (row.standing != Standing::Differs || is_counter(row.key)) return;
  const std::string name = Key::parse(row.key).name;
  const double length = row.gap.distance() / row.relative;
  const bool tracked = found_->gaps.contains("param/" + name) || found_->gaps.contains("buffer/" + name);
  double inherited = incoming(row.key).distance() + (tracked ? 0 : limit::agreement(precision_, noise()) * length);
  for (const char* source : {"param/", "buffer/"})
    inherited += outgoing(source + name).distance() + incoming(source + name).distance();
  const Precision format = std::max(storage(), stored_as(row.key));
  const double agreement = tolerance::of_value(format) + (inherited / length);
  if (row.relative <= agreement) return settle(row, agreement, kNever);
  const bool still = stood_still(row, agreement * length);
  const double wider = agreement + (tolerance::of_increment(format) * row.gap.reference() / length);
  settle(row, wider, still ? 0 : tracked ? limit::kEmaProof * wider : kNever);
}

}  // namespace lockstep
