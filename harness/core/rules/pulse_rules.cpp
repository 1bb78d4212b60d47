#include "harness/core/rules/pulse_rules.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <deque>

#include "harness/core/judge/margins.hpp"

namespace lockstep {
namespace {

namespace cheap = tolerance::pulses;

std::int64_t steps_of_both(const Pulses& one, const Pulses& other) { return std::min(one.steps(), other.steps()); }

/// About 1 for two batches that have nothing to do with each other. A side may repeat each sample on several ranks.
double gap_of(const Pulses::Samples& one, const Pulses::Samples& other) {
  if (one.count == 0 || other.count == 0) return one.count == other.count ? 0 : 1;
  const double size = std::max(one.squares / one.count, other.squares / other.count);
  const double means = std::abs((one.sum / one.count) - (other.sum / other.count));
  const double squares = std::abs((one.squares / one.count) - (other.squares / other.count));
  return size == 0 ? 0
                   : std::sqrt(std::min(one.count, other.count)) * std::max(means / std::sqrt(size), squares / size);
}

/// How parameters are grouped is an optimizer's own affair, so each rate need only be among the other side's. A loop
/// that updates by hand shows none.
bool are_among(const std::vector<double>& rates, const std::vector<double>& others, double share, double least) {
  return others.empty() || std::ranges::all_of(rates, [&](double rate) {
           return std::ranges::any_of(
               others, [&](double other) { return std::abs(rate - other) <= share * std::max(std::abs(rate), least); });
         });
}

/// A loop may hold its schedule back when a step is skipped, so the reference's step with as many updates will do too.
std::optional<std::int64_t> first_other_rate(const Pulses& reference, const Pulses& candidate, std::int64_t first) {
  std::vector<std::int64_t> step_of_update;
  for (std::int64_t step = 0; step < reference.steps(); ++step) {
    if (!reference.skipped[step]) step_of_update.push_back(step);
  }
  double largest = 0;
  std::size_t updates = 0;
  for (std::int64_t step = 0; step < steps_of_both(reference, candidate);
       updates += candidate.skipped[step++] ? 0 : 1) {
    for (const double rate : reference.rates[step]) largest = std::max(largest, rate);
    const double share =
        std::min(static_cast<double>(step + 1) * tolerance::rate(Precision::Float32), cheap::kMostPiledUp);
    const auto agrees_with = [&](std::int64_t theirs) {
      const double least = cheap::kLeastRate * largest;
      return are_among(candidate.rates[step], reference.rates[theirs], share, least) &&
             are_among(reference.rates[theirs], candidate.rates[step], share, least);
    };
    if (step >= first && !agrees_with(step) && updates < step_of_update.size() && !agrees_with(step_of_update[updates]))
      return step;
  }
  return std::nullopt;
}

class PulseRules {
 public:
  PulseRules(const Pulses& reference, const Pulses& candidate, std::int64_t first,
             const std::set<std::int64_t>& followed)
      : reference_(&reference),
        candidate_(&candidate),
        steps_(steps_of_both(reference, candidate)),
        first_(std::min(first, steps_)),
        followed_(&followed) {}

  PulseFindings judge() {
    judge_streams();
    judge_inputs();
    judge_rates();
    judge_finiteness();
    for (const Pulses* side : {candidate_, reference_}) {
      if (!side->other_training) continue;
      found_.unjudged.push_back({Omission::Training, "the training at " + *side->other_training,
                                 "it trains other parameters than the judged steps do. To judge that one, put "
                                 "lockstep.record around it"});
      break;
    }
    find_jumps();
    find_parting();
    return std::move(found_);
  }

 private:
  static void find(std::optional<Finding>& first, std::int64_t step, const std::string& tensor, Cause cause,
                   const char* phase, std::string evidence) {
    if (first && first->step <= step) return;
    first = {.step = step,
             .tensor = tensor,
             .phase = phase,
             .cause = cause,
             .evidence = {std::move(evidence)},
             .advice = std::string(advice_for(cause))};
  }

  void judge_streams() {
    std::int64_t in_a_row = 0;
    for (std::int64_t step = 0; step < steps_ && !reference_->repeats[step]; ++step) {
      in_a_row = candidate_->repeats[step] ? in_a_row + 1 : 0;
      if (in_a_row < cheap::kRepeatsInARow) continue;
      return find(found_.finding, step + 1 - in_a_row, "draw/*", Cause::RandomStream, "in its random numbers",
                  "From this step on, the candidate draws numbers that it has drawn before. The reference never does.");
    }
  }

  /// Returns whether other samples would have shown at every step.
  bool judge_input(const std::string& key) {
    const auto plain = reference_->inputs.find(key);
    if (plain == reference_->inputs.end()) return false;
    double usual = cheap::kSameInputs;
    for (std::int64_t step = 0; step < steps_; ++step) {
      const double gap = followed_->contains(step) ? 0 : gap_of(plain->second[step], candidate_->inputs.at(key)[step]);
      if (step >= first_ && gap > cheap::kOtherInputs * usual) {
        find(
            found_.finding, step, key, Cause::InputsDiffer, "in its inputs",
            "The two sides give their models other samples at this step, and gave them the same at every step before.");
        break;
      }
      usual = std::max(usual, gap);
    }
    return cheap::kOtherInputs * usual < 1;
  }

  void judge_inputs() {
    const auto leave = [&](const std::string& what, const char* why) {
      found_.unjudged.push_back({Omission::Tensors, what, why});
    };
    if (candidate_->inputs.empty()) leave("input", "no hook sees them, so the cheap checks went without them");
    for (const auto& item : candidate_->inputs) {
      if (!judge_input(item.first)) {
        leave(item.first,
              "that is drawn, computed or laid out in another way on each side, so the cheap checks went without it");
      }
    }
  }

  void judge_rates() {
    if (const std::optional<std::int64_t> step = first_other_rate(*reference_, *candidate_, first_)) {
      find(found_.finding, *step, "lr", Cause::LearningRate, "in its learning rate",
           fmt::format("The candidate has {:.6g}, and the reference {:.6g}.", fmt::join(candidate_->rates[*step], ", "),
                       fmt::join(reference_->rates[*step], ", ")));
    }
  }

  void judge_finiteness() {
    if (const std::optional<std::int64_t> step = reference_->non_finite) {
      found_.unjudged.push_back({Omission::Difference, fmt::format("the steps from {} on", *step),
                                 "the reference's weights are not finite after that, which proves nothing"});
    } else if (candidate_->non_finite && *candidate_->non_finite < reference_->steps()) {
      find(found_.non_finite, *candidate_->non_finite, "param/*", Cause::NonFinite, "in its update",
           "The candidate's weights or buffers turn NaN or infinite, and the reference's do not.");
    }
  }

  [[nodiscard]] bool is_free(std::int64_t step) const {
    return !followed_->contains(step) && !reference_->skipped[step] && !candidate_->skipped[step];
  }

  /// The candidate's over the reference's in the first steps. The sides may count a loss or share out a norm unalike.
  [[nodiscard]] double scale_of(std::vector<double> Pulses::* signal) const {
    double plain = 0;
    double fast = 0;
    for (std::int64_t step = 0; step < first_; ++step) {
      if (!is_free(step) || std::isnan((reference_->*signal)[step] + (candidate_->*signal)[step])) continue;
      plain += std::abs((reference_->*signal)[step]);
      fast += std::abs((candidate_->*signal)[step]);
    }
    return plain > 0 && fast > 0 ? fast / plain : 1;
  }

  /// At each step, the gap over the largest of late.
  [[nodiscard]] std::vector<double> surprises_in(std::vector<double> Pulses::* signal) const {
    const double scale = scale_of(signal);
    std::vector<double> surprises(steps_);
    std::deque<double> gaps;
    double last = 0;
    for (std::int64_t step = 0; step < steps_; ++step) {
      const double plain = (reference_->*signal)[step];
      const double fast = (candidate_->*signal)[step] / scale;
      if (!is_free(step) || (std::isnan(plain) && std::isnan(fast))) continue;
      double gap = plain == fast ? 0 : std::abs(fast - plain) / std::max({std::abs(plain), std::abs(fast), last});
      gap = std::isnan(gap) ? 1 : gap;
      if (step >= first_) surprises[step] = gap / std::max(cheap::kLeastGap, gaps.empty() ? 0 : std::ranges::max(gaps));
      last = std::isnan(plain) ? last : std::abs(plain);
      gaps.push_back(gap);
      if (std::ssize(gaps) > cheap::kLately) gaps.pop_front();
    }
    return surprises;
  }

  /// The first and the largest. Between sides that have agreed in every bit, any gap is one.
  void find_jumps() {
    std::vector<double> surprises(steps_);
    std::int64_t equal = steps_;
    for (const auto signal : {&Pulses::losses, &Pulses::gradients, &Pulses::strides}) {
      std::ranges::transform(surprises, surprises_in(signal), surprises.begin(), std::ranges::max);
      for (std::int64_t step = 0; step < equal; ++step) {
        if (std::abs((reference_->*signal)[step] - (candidate_->*signal)[step]) > 0) equal = step;
      }
    }
    if (equal >= first_ && equal < steps_) found_.jumps.insert(equal);
    const auto earliest = std::ranges::find_if(surprises, [](double surprise) { return surprise > cheap::kJump; });
    if (earliest == surprises.end()) return;
    found_.jumps.insert({earliest - surprises.begin(), std::ranges::max_element(surprises) - surprises.begin()});
  }

  void find_parting() {
    const double scale = scale_of(&Pulses::losses);
    double largest = 0;
    for (std::int64_t end = cheap::kLately; end <= steps_ && !found_.parting; end += cheap::kLately) {
      double size = 0;
      double apart = 0;
      for (std::int64_t step = end - cheap::kLately; step < end; ++step) {
        const double gap = (candidate_->losses[step] / scale) - reference_->losses[step];
        size += std::isnan(gap) ? 0 : std::abs(reference_->losses[step]);
        apart += std::isnan(gap) ? 0 : gap;
      }
      largest = std::max(largest, size);
      if (end > first_ && std::abs(apart) > cheap::kParted * largest) found_.parting = end - 1;
    }
  }

  const Pulses* reference_;
  const Pulses* candidate_;
  std::int64_t steps_;
  std::int64_t first_;
  const std::set<std::int64_t>* followed_;
  PulseFindings found_;
};

}  // namespace

PulseFindings judge_pulses(const Pulses& reference, const Pulses& candidate, std::int64_t first,
                           const std::set<std::int64_t>& followed) {
  return PulseRules(reference, candidate, first, followed).judge();
}

bool follows_the_weights(const Finding& finding, const Pulses& reference, const Pulses& wandering) {
  if (finding.cause == Cause::LearningRate) return first_other_rate(reference, wandering, 0).has_value();
  const auto other = wandering.inputs.find(finding.tensor);
  for (std::int64_t step = 0; other != wandering.inputs.end() && step < steps_of_both(reference, wandering); ++step) {
    if (gap_of(reference.inputs.at(finding.tensor)[step], other->second[step]) > cheap::kSameInputs) return true;
  }
  return false;
}

}  // namespace lockstep
