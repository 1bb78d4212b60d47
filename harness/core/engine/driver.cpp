#include "harness/core/engine/driver.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/core/engine/snapshot.hpp"
#include "harness/core/judge/margins.hpp"

namespace lockstep {
namespace {

constexpr std::int64_t kAftermath = 5;

bool has_measured_noise(const std::string& key) { return tolerance::is_measured(kind_of(key)); }

/// Whether the forward passes are bit-equal, and the reference's gradients of any use.
bool backward_is_comparable(const Record& reference, const Record& candidate, const Record& probe) {
  return std::ranges::all_of(reference, [&](const auto& item) {
    const auto& [key, array] = item;
    if (kind_of(key) == Kind::Gradient) {
      const Array* probed = probe.find(key);
      return probed != nullptr && probed->shape == array.shape && measure(array, *probed).elements == array.size();
    }
    return kind_of(key) != Kind::Output || (candidate.find(key) != nullptr && same_bits(array, candidate[key]));
  });
}

/// A side may have been recorded with its evaluation or its export alone.
Record of_kinds_in(const Record& record, const Record& other) {
  std::set<Kind> kinds;
  for (const auto& item : other) kinds.insert(kind_of(item.first));
  return only(record, [&](const std::string& key) { return kinds.contains(kind_of(key)); });
}

class Driver final : public Drive {
 public:
  Driver(CheckContext& context, const Walk& walk, Judge judge)
      : context_(&context),
        walk_(walk),
        setup_(context.setup),
        candidate_(context.candidate->lead({.float64 = walk.float64})),
        reference_(context.reference->follow({.float64 = walk.float64, .variation = {.lowered = walk.lowered}})),
        judge_(std::move(judge)) {
    if (walk.float64) setup_.formats.storage = Precision::Float64;
  }

  bool advance() override {
    const std::int64_t index = taken_;
    if (index >= steps_ || done()) return false;
    context_->progress(fmt::format("{}, step {} of {}", walk_.check, index + 1, steps_));
    enter(index);
    if (!done()) take(index);
    if (!done() && !walk_.lowered && evaluates_after(index, steps_)) evaluate(index);
    return true;
  }

  [[nodiscard]] Judgement so_far() const override { return judge_.judgement(); }
  [[nodiscard]] bool has_given_up() const override { return out_of_probes_; }

  Judgement finish() override {
    while (taken_ < context_->steps && advance()) {
    }
    note_narrowing();
    const Judgement found = judgement();
    return found.finding && context_->aftermath && !context_->diverged ? with_aftermath(found) : found;
  }

 private:
  [[nodiscard]] bool done() const { return abstains_ || judge_.done(); }
  /// As the training counts it.
  [[nodiscard]] std::int64_t number_of(std::int64_t index) const { return context_->start + index; }

  void enter(std::int64_t index) {
    ++entered_;
    entering_ = candidate_->enter();
    const CheckContext::Overhead overhead(*context_);
    if (index == 0) {
      judge_.start(reference_->enter(), entering_);
      state_.take(only(entering_, holds_state), *candidate_);
    }
    if (setup_.own_loop) return enter_own_loop(index);
    judge_.enter(number_of(index), state_.record(), entering_);
    entering_ = {};
  }

  void enter_own_loop(std::int64_t index) {
    const Trace* followed = context_->reference->trace_of({.float64 = walk_.float64});
    if (followed == nullptr || !context_->in_lockstep || !followed->header().declares.contains(declared::kRerun))
      return;
    if (index > 0) {
      reference_->load(state_.record(), index, {});
      judge_.hold_entering(number_of(index), state_.record(), reference_->enter(), entering_);
    } else if (context_->start > 0 && has_moving_average(followed->header())) {
      const Record arrived =
          only(followed->read(-1).entering, [&](const std::string& key) { return entering_.find(key) != nullptr; });
      judge_.hold_averages(number_of(index), arrived,
                           only(entering_, [&](const std::string& key) { return arrived.find(key) != nullptr; }));
    }
  }

  void take(std::int64_t index) {
    ++taken_;
    const Record led = candidate_->step();
    const auto work = [&] { return reference_->follow(led); };
    hold(index, led, work, [&](const Record& reference) {
      judge_.step(number_of(index), {state_.record(), reference, led, probe_.record(), setup_.may_skip(index),
                                     probes_ == tolerance::kMostProbes});
      if (walk_.lowered) consider_abstaining(reference, led);
    });
    if (setup_.own_loop && context_->in_lockstep && judge_.done() && index > 0) {
      reference_->load(state_.record(), index, {});
      judge_.blame_entering(number_of(index), reference_->enter(), entering_);
    }
    const CheckContext::Overhead overhead(*context_);
    state_.take(only(led, holds_state), *candidate_);
  }

  void evaluate(std::int64_t index) {
    const Record led = candidate_->evaluate();
    if (led.empty()) return;
    const auto work = [&] { return reference_->evaluate(); };
    hold(index + 1, led, work, [&](const Record& reference) {
      judge_.evaluation(number_of(index),
                        {{}, of_kinds_in(reference, led), of_kinds_in(led, reference), probe_.record()});
    });
  }

  /// Lets `judge` see the reference's `work`. In a narrow format, rounding may have flipped a decision with a large
  /// effect, such as a sample's route, that one probe misses. An error is a divergence only if no probe explains it.
  void hold(std::int64_t index, const Record& led, const std::function<Record()>& work,
            const std::function<void(const Record&)>& judge) {
    const Judge before = judge_;
    for (probes_ = 1;; ++probes_) {
      if (walk_.probed && !needs_no_probe(index, led, work)) probe(index, work);
      load(index, {.lowered = walk_.lowered});
      const Record followed = work();
      const CheckContext::Overhead overhead(*context_);
      judge(followed);
      const bool doubtful = judge_.done() && judge_.precision() != Precision::Float64 && walk_.probed &&
                            !walk_.lowered && !context_->diverged && !aftermath_;
      const std::optional<Finding> finding = doubtful ? judge_.judgement().finding : std::nullopt;
      if (!finding || !has_measured_noise(finding->tensor) || probes_ == tolerance::kMostProbes) return;
      // Each probe of a script is a run of its own, and the judge has weighed a missing gradient already.
      if (setup_.own_loop && finding->cause == Cause::MissingGradient) return;
      out_of_probes_ = !walk_.doubts ||
                       !context_->reference->offers({.float64 = walk_.float64, .variation = {.probe = probes_ + 1}});
      if (out_of_probes_) return;
      judge_ = before;
    }
  }

  /// Each probe of a script is a run of its own. Where the sides have the same bits, the reference stands in for it.
  bool needs_no_probe(std::int64_t index, const Record& led, const std::function<Record()>& work) {
    if (!context_->reruns || probes_ > 1) return false;
    load(index, {.lowered = walk_.lowered});
    const Record measured = only(work(), has_measured_noise);
    const bool same = std::ranges::all_of(measured, [&](const auto& item) {
      return led.find(item.first) != nullptr && same_bits(item.second, led[item.first]);
    });
    if (!same) return false;
    narrow();
    probe_.take(measured, *reference_);
    return true;
  }

  /// Does the reference's `work` with other rounding, into `probe_`.
  void probe(std::int64_t index, const std::function<Record()>& work) {
    Precision probed_in{};
    narrow();
    do {  // again, if the probe itself came upon a narrower format
      probed_in = judge_.precision();
      load(index, walk_.lowered ? Variation{.probe = 1, .lowered = true, .loss_scale = tolerance::kOddScale}
                                : Variation{.probe = probes_, .jitter = tolerance::jitter(probed_in)});
      const Record probed = work();
      const CheckContext::Overhead overhead(*context_);
      probe_.take(only(probed, has_measured_noise), *reference_);
      narrow();
    } while (probed_in != judge_.precision());
  }

  void load(std::int64_t index, const Variation& variation) {
    const CheckContext::Overhead overhead(*context_);
    reference_->load(state_.record(), index, variation);
  }

  void narrow() { judge_.narrow(std::max(candidate_->narrowed().to, reference_->narrowed().to)); }

  void note_narrowing() {
    std::set<std::string> operators = candidate_->narrowed().by;
    operators.merge(reference_->narrowed().by);
    if (operators.empty() || !walk_.probed) return;
    context_->notes.push_back(fmt::format("The float64 run is narrowed to {} by {}, which lowers the resolution.",
                                          name_of(judge_.precision()), fmt::join(operators, ", ")));
  }

  void consider_abstaining(const Record& reference, const Record& candidate) {
    const Array* samples = reference.find("input/sample");
    const std::size_t rows = samples != nullptr ? samples->size() : 0;
    // Sides that were bit-equal on such a batch before take the same kernels, so a large error now is no rounding.
    const std::optional<Finding> finding = judge_.judgement().finding;
    const bool proved = equal_on_.contains(rows) && finding && kind_of(finding->tensor) <= Kind::Output;
    abstains_ = !proved && !backward_is_comparable(reference, candidate, probe_.record());
    equal_on_.insert(rows);
  }

  [[nodiscard]] Judgement judgement() const {
    Judgement result = judge_.judgement();
    if (abstains_) {
      return {.check = result.check,
              .precision = result.precision,
              .verdict = Verdict::Skipped,
              .reason = "the mode's forward pass rounds another way than the reference's does in that format"};
    }
    if (out_of_probes_) {
      const Finding finding = std::exchange(result.finding, std::nullopt).value();
      withdraw(result, Verdict::Inconclusive,
               fmt::format("At step {}, {} differs by more than {} of {} probes explain. Record the reference again, "
                           "to get the others.",
                           finding.step, finding.tensor, probes_, tolerance::kMostProbes));
    }
    return result;
  }

  /// A judgement that has a finding, with the map and the losses of a few more steps, which show how it spreads.
  Judgement with_aftermath(Judgement found) {
    aftermath_ = true;
    const std::int64_t end = std::min(steps_, found.finding->step - context_->start + kAftermath);
    try {
      for (std::int64_t index = taken_; index < end; ++index) {
        if (index == entered_) enter(index);
        take(index);
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a broken run may not get far; the finding stands
    }
    const Judgement later = judge_.judgement();
    found.finding->map = later.finding->map;
    found.losses = later.losses;
    return found;
  }

  CheckContext* context_;
  Walk walk_;
  std::int64_t steps_ = std::min(context_->steps, walk_.most_steps);
  Setup setup_;
  std::unique_ptr<Trainer> candidate_;
  std::unique_ptr<Follower> reference_;
  Judge judge_;
  Record entering_;  ///< kept through the step only for a user's own loop, whose records last
  Snapshot state_;   ///< the candidate's, as it left the last step
  Snapshot probe_;
  int probes_ = 1;  ///< of the step being judged
  std::int64_t entered_ = 0;
  std::int64_t taken_ = 0;
  bool abstains_ = false;
  bool out_of_probes_ = false;
  bool aftermath_ = false;
  std::set<std::size_t> equal_on_;  ///< sizes of batch
};

}  // namespace

std::unique_ptr<Drive> drive(CheckContext& context, const Walk& walk, Judge judge) {
  return std::make_unique<Driver>(context, walk, std::move(judge));
}

}  // namespace lockstep
