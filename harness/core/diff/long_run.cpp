#include "harness/core/diff/long_run.hpp"

#include <fmt/format.h>

#include <numeric>

#include "harness/core/engine/later_steps.hpp"
#include "harness/core/rules/pulse_rules.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {
namespace {

/// A reference that turns NaN within so many steps of the candidate is as unstable as that.
constexpr std::int64_t kStepsOfGrace = 20;

std::vector<double> means_of(const std::vector<double>& losses, std::int64_t every, std::int64_t steps) {
  std::vector<double> means;
  for (std::int64_t step = 0; step < steps; step += every) {
    const std::int64_t count = std::min(every, steps - step);
    means.push_back(std::reduce(losses.begin() + step, losses.begin() + step + count) / static_cast<double>(count));
  }
  return means;
}

/// A survey takes both sides to the end, and judges single steps on the way. A second round then takes a close look at
/// whatever that leaves in doubt, with as many steps in a row and as many runs as the first steps may have.
class LongRun {
 public:
  LongRun(const TrainingPair& pair, const LongRunOptions& options, CaseResult result)
      : pair_(&pair), options_(&options), first_(result), result_(std::move(result)) {}

  LongRunResult run() {
    survey();
    try {
      if (!carries_more_) look_closely();
    } catch (const std::runtime_error& error) {
      if (!seen_ && !cheap_) throw;
      result_.notes.push_back(fmt::format("A later check failed: {}", error.what()));
    }
    if (carries_more_) seen_.reset();
    if (carries_more_ && !cheap_) return {.result = std::move(first_)};
    conclude();
    return {.result = std::move(result_), .has_later_steps = true};
  }

 private:
  /// Only a run shows how long the candidate is and which of its steps are of a new kind, so it may take two.
  void lead(std::optional<Round>& round) {
    const std::int64_t until = options_->until;
    round.emplace(*pair_, windows_around(scheduled_steps(options_->first, until), 1, until, {}).value(), until,
                  options_->cuts_in_default);
    const std::int64_t steps = round->led().non_finite.value_or(round->led().steps());
    ends_late_ = round->led().ends_late;
    StepSet chosen = scheduled_steps(options_->first, round->led().non_finite ? until : steps);
    chosen.merge(new_kinds_in(round->led(), options_->first).chosen);
    const std::optional<std::vector<Window>> wanted = windows_around(chosen, 1, steps, ends_late_);
    carries_more_ = !wanted;
    if (!round->take(wanted.value_or(std::vector<Window>())))
      round.emplace(*pair_, wanted.value(), until, options_->cuts_in_default);
  }

  void survey() {
    std::optional<Round> round;
    lead(round);
    const Pulses& led = round->led();
    const std::int64_t until =
        std::min(options_->until, led.non_finite ? *led.non_finite + kStepsOfGrace : led.steps() + 1);
    const Pulses followed = round->follow(until);
    const PulseFindings cheap = judge_pulses(followed, led, options_->first, steps_in(round->windows()));
    std::ranges::copy_if(cheap.unjudged, std::back_inserter(first_.unjudged),
                         [](const Unjudged& entry) { return entry.kind == Omission::Training; });
    cheap_ = cheap.non_finite;
    if (cheap.finding && cheap.finding->cause != Cause::RandomStream &&
        follows_the_weights(*cheap.finding, followed, round->wander(until))) {
      carries_more_ = true;
    } else if (cheap.finding && (!cheap_ || cheap.finding->step <= cheap_->step)) {
      cheap_ = cheap.finding;
    }
    if (carries_more_) return;
    take_pulses(followed, led, cheap);
    round->end_at(end_);
    for (const Window& window : round->windows()) {
      CaseResult found = judge(*round, window, options_->depth, Depth::Layers);
      if (is_settled(found, Depth::Layers)) {
        add_later_steps(std::move(found), result_);
        continue;
      }
      if (carries_more(*round, window)) return;
      doubts_.insert(found.finding ? found.finding->step : window.start);
      if (!found.finding) continue;
      return see(std::move(found));
    }
  }

  void take_pulses(const Pulses& followed, const Pulses& led, const PulseFindings& cheap) {
    const std::int64_t steps = std::min(followed.steps(), led.steps());
    const auto most = static_cast<std::int64_t>(Losses::kMostSteps);
    const std::int64_t every = std::max<std::int64_t>(1, (steps + most - 1) / most);
    result_.judged.losses = {means_of(followed.losses, every, steps), means_of(led.losses, every, steps)};
    result_.judged.steps_a_loss = every;
    result_.judged.checked = steps;
    std::ranges::copy(cheap.unjudged, std::back_inserter(result_.unjudged));
    if (followed.steps() != led.steps() && !led.non_finite && !followed.non_finite) {
      other_lengths_ = fmt::format("The candidate takes {}, and the reference {}.", so_many(led.steps(), "step"),
                                   followed.steps() > led.steps() ? "more" : std::to_string(followed.steps()));
    }
    end_ = std::min(steps, led.non_finite.value_or(steps) + 1);
    if (cheap.finding) end_ = std::min(end_, cheap.finding->step);
    parting_ = cheap.parting;
    doubts_ = cheap.jumps;
    for (const std::optional<std::int64_t>& step : {cheap.parting, led.non_finite}) {
      if (step) doubts_.insert(*step);
    }
    for (const Pulses* side : {&followed, &led}) {
      NewKinds kinds = new_kinds_in(*side, options_->first);
      new_kinds_.merge(kinds.chosen);
      left_kinds_.merge(kinds.left);
    }
  }

  void see(CaseResult found) {
    end_ = found.finding->step + 1;
    seen_ = std::move(found);
  }

  /// Whether no further run could add anything. Only the layers sharpen a coarse tensor.
  [[nodiscard]] bool is_settled(CaseResult found, Depth depth) const {
    Demands demands = options_->demands;
    demands.allowed.value().insert(Omission::Updates);
    if (depth >= Depth::Layers) demands.allowed->insert(Omission::Coarse);
    close_account(demands, found);
    return passes(found.verdict);
  }

  [[nodiscard]] CaseResult judge(Round& round, const Window& window, Depth depth, Depth deepest) const {
    CaseResult found = round.judge(window, depth);
    return depth == deepest || found.finding || is_settled(found, depth) ? found : round.judge(window, deepest);
  }

  /// It is a property of the training, so one window answers for all.
  bool carries_more(Round& round, const Window& window) {
    if (!std::exchange(has_wandered_, true)) carries_more_ = round.carries_more(window);
    return carries_more_;
  }

  [[nodiscard]] bool is_judged(std::int64_t step) const { return std::ranges::count(result_.judged.steps, step) > 0; }

  void look_closely() {
    std::ranges::copy_if(new_kinds_, std::inserter(doubts_, doubts_.end()),
                         [&](std::int64_t step) { return !is_judged(step); });
    const std::optional<std::vector<Window>> windows = windows_around(doubts_, kDefaultSteps, end_, ends_late_);
    carries_more_ = !windows && !seen_;
    if (!windows || windows->empty()) return;
    Round round(*pair_, *windows, windows->back().end, /*cuts_in_default=*/false);
    for (const Window& window : round.windows()) {
      CaseResult found = judge(round, window, Depth::Layers, pair_->deepest);
      const bool settled = is_settled(found, Depth::Logic);
      if (!settled && carries_more(round, window)) return;
      if (found.finding) return see(std::move(found));
      if (settled && seen_ && seen_->finding->step < window.end) {
        const Finding gone = std::exchange(seen_, std::nullopt)->finding.value();
        result_.unjudged.push_back(
            {Omission::Difference, gone.tensor,
             fmt::format("at step {} that differed in one run, and not in the next", gone.step)});
      }
      add_later_steps(std::move(found), result_);
    }
  }

  void conclude() {
    if (cheap_ && (!seen_ || cheap_->step < seen_->finding->step))
      seen_ = {.verdict = Verdict::Diverged, .finding = cheap_, .checks = result_.checks};
    if (seen_) {
      const std::int64_t step = seen_->finding->step;
      const bool by_pulses = cheap_ && cheap_->step == step;
      add_later_steps(*std::move(seen_), result_);
      std::erase_if(result_.judged.steps, [&](std::int64_t later) { return later > step; });
      const auto before = std::ranges::lower_bound(result_.judged.steps, step);
      if (!by_pulses && before != result_.judged.steps.begin() && *std::prev(before) + 1 < step) {
        result_.finding->evidence.push_back(fmt::format(
            "The last step to pass the full checks was {}, so this may have begun before.", *std::prev(before)));
      }
      return;
    }
    if (!other_lengths_.empty()) return withdraw(result_, Verdict::Inconclusive, other_lengths_);
    for (const std::int64_t step : left_kinds_) {
      if (is_judged(step)) continue;
      result_.unjudged.push_back({Omission::Check, fmt::format("step {}", step),
                                  "that is of a new kind, but so many are that it got only the cheap checks"});
    }
    if (parting_) {
      result_.notes.push_back(
          fmt::format("The losses have parted by step {}, though from the same state that step agrees.", *parting_));
    }
  }

  const TrainingPair* pair_;
  const LongRunOptions* options_;
  CaseResult first_;
  CaseResult result_;
  std::int64_t end_ = 0;  ///< no step from here on is worth a look
  std::optional<Finding> cheap_;
  std::optional<CaseResult> seen_;  ///< the earliest divergence of a window
  std::vector<bool> ends_late_;
  StepSet doubts_;
  StepSet new_kinds_;
  StepSet left_kinds_;
  std::optional<std::int64_t> parting_;
  std::string other_lengths_;
  bool has_wandered_ = false;
  bool carries_more_ = false;
};

}  // namespace

LongRunResult judge_long_run(const TrainingPair& pair, const LongRunOptions& options, CaseResult result) {
  return LongRun(pair, options, std::move(result)).run();
}

}  // namespace lockstep
