
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/core/judge/judge.hpp"
#include "harness/core/judge/margins.hpp"
#include "harness/torch/data/hash.hpp"
#include "harness/torch/run/narrowing.hpp"
#include "harness/torch/run/records.hpp"
#include "harness/torch/run/trial.hpp"
#include "harness/torch/train/jitter.hpp"
#include "harness/torch/train/registry.hpp"

namespace lockstep {
namespace {

/// An evaluation follows this step as well as the last, so that the steps after it show what it left behind.
constexpr std::int64_t kEarlyEvaluation = 1;

constexpr int kMostProbes = 24;
constexpr std::int64_t kAftermath = 5;

bool holds_state(const std::string& key) { return is_state(kind_of(key)); }

bool has_measured_noise(const std::string& key) { return tolerance::is_measured(kind_of(key)); }

/// The same as the modes' first loss scale, which keeps float16's small gradients from vanishing.
constexpr double kLossScale = 128;
/// No power of two, so that a loss scaled by it makes the backward pass round another way, and nothing else.
constexpr double kOddScale = 0.73;

const char* name_of(Question question) {
  return std::array{"logic", "end to end", "backward pass"}.at(static_cast<std::size_t>(question));
}

/// Whether the forward passes are bit-equal, and the reference's gradients of any use.
bool backward_is_comparable(const Record& reference, const Record& candidate, const Record& probe) {
  return std::ranges::all_of(reference, [&](const auto& item) {
    const auto& [key, array] = item;
    if (kind_of(key) == Kind::Gradient) return measure(array, probe[key]).elements == array.size();
    return kind_of(key) != Kind::Output || (candidate.find(key) != nullptr && same_bits(array, candidate[key]));
  });
}

Formats formats_of(const TrainingConfig& config) {
  const auto* adam = std::get_if<Adam>(&config.scenario.recipe.optimizer);
  return {.storage = config.storage,
          .arithmetic = config.storage == Precision::Float64 ? config.storage : config.arithmetic,
          .memory = adam != nullptr ? tolerance::memory_of(std::max(adam->beta1, adam->beta2)) : 1};
}

class Lockstep {
 public:
  Lockstep(Trial& trial, const TrainingConfig& config, Question question)
      : trial_(&trial),
        question_(question),
        config_(config),
        candidate_(trial.make_candidate(config)),
        reference_(registry().reference(config)),
        judge_(name_of(question), formats_of(config),
               {.statistics_per_replica = config.contract.batch_norm_shards > 1, .overrides = trial.overrides}) {}

  void step(std::int64_t index) {
    enter(index);
    if (!judge_.done()) take(index);
  }

  /// A judgement that has a finding, with the map and the losses of a few more steps, which show how it spreads.
  Judgement with_aftermath(Judgement found, std::int64_t steps) {
    aftermath_ = true;
    try {
      for (std::int64_t index = taken_; index < std::min(steps, found.finding->step + kAftermath); ++index) {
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

  void evaluate(std::int64_t index) {
    const Tensors led = watched([&] { return candidate_->evaluate(); });
    const auto work = [&] { return reference_->evaluate(); };
    hold(index + 1, work,
         [&](const Record& reference) { judge_.evaluation(index, {{}, reference, as_record(led), probe_.record()}); });
  }

  [[nodiscard]] bool done() const { return abstains_ || judge_.done(); }
  [[nodiscard]] Judgement judgement() const {
    Judgement result = judge_.judgement();
    if (!abstains_) return result;
    return {.check = result.check,
            .precision = result.precision,
            .verdict = Verdict::Skipped,
            .reason = "the mode's forward pass rounds another way than the reference's does in that format"};
  }
  [[nodiscard]] const Narrowing& narrowing() const { return narrowing_; }

 private:
  void take(std::int64_t index) {
    ++taken_;
    const Tensors led = watched([&] { return candidate_->step(); });
    const auto work = [&] { return reference_->follow(led); };
    hold(index, work, [&](const Record& reference) {
      const Record candidate = as_record(led);
      judge_.step(index, {state_.record(), reference, candidate, probe_.record(), config_.may_skip(index),
                          probes_ == kMostProbes});
      if (question_ == Question::Backward) consider_abstaining(reference, candidate);
    });
    const Trial::Overhead overhead(*trial_);
    state_.take(led, holds_state);
  }

  void enter(std::int64_t index) {
    ++entered_;
    const Tensors entering = candidate_->enter();
    const Trial::Overhead overhead(*trial_);
    const Record record = as_record(entering);
    if (index == 0) {
      judge_.start(as_record(reference_->enter()), record);
      state_.take(entering, holds_state);
    }
    judge_.enter(index, state_.record(), record);
  }

  Tensors watched(const std::function<Tensors()>& work) {
    if (config_.storage != Precision::Float64) return work();
    Tensors results = narrowing_.watch(work);
    judge_.narrow(narrowing_.coarsest());
    return results;
  }

  void consider_abstaining(const Record& reference, const Record& candidate) {
    const std::int64_t rows = reference["input/sample"].shape[0];
    // Sides that were bit-equal on such a batch before take the same kernels, so a large gap now is no rounding.
    const std::optional<Finding> finding = judge_.judgement().finding;
    const bool proved = equal_on_.contains(rows) && finding && kind_of(finding->tensor) <= Kind::Output;
    abstains_ = !proved && !backward_is_comparable(reference, candidate, probe_.record());
    equal_on_.insert(rows);
  }

  /// Lets `judge` see the reference's `work`. In a narrow format, rounding may have flipped a decision with a large
  /// effect, such as a sample's route, that one probe misses. A gap is proof only if no probe explains it.
  void hold(std::int64_t index, const std::function<Tensors()>& work, const std::function<void(const Record&)>& judge) {
    const Judge before = judge_;
    for (probes_ = 1;; ++probes_) {
      const Tensors followed = follow(index, work);
      const Trial::Overhead overhead(*trial_);
      judge(as_record(followed));
      const bool doubtful = judge_.done() && judge_.precision() != Precision::Float64 &&
                            question_ != Question::Backward && !trial_->parted && !aftermath_;
      const std::optional<Finding> finding = doubtful ? judge_.judgement().finding : std::nullopt;
      if (!finding || !has_measured_noise(finding->tensor) || probes_ == kMostProbes) return;
      const Precision precision = judge_.precision();
      judge_ = before;
      judge_.narrow(precision);
    }
  }

  /// Does the reference's `work` from the candidate's state: first jittered, into `probe_`, and then as it is.
  Tensors follow(std::int64_t index, const std::function<Tensors()>& work) {
    Precision probed_in{};
    do {  // again, if the probe itself came upon a narrower format
      probed_in = judge_.precision();
      load_jittered(index);
      const Tensors probed = watched(work);
      const Trial::Overhead overhead(*trial_);
      probe_.take(probed, has_measured_noise);
    } while (probed_in != judge_.precision());
    {
      const Trial::Overhead overhead(*trial_);
      reference_->load(state_.tensors(), index, question_ == Question::Backward ? lowered(1) : Variation());
    }
    return work();
  }

  static Variation lowered(double factor) { return {.lowered = true, .loss_scale = kLossScale * factor}; }

  void load_jittered(std::int64_t index) {
    const Trial::Overhead overhead(*trial_);
    if (question_ == Question::Backward) return reference_->load(state_.tensors(), index, lowered(kOddScale));
    const auto jitter = std::make_shared<Jitter>(stream_key(config_.seed, Purpose::Jitter, index) + probes_ - 1,
                                                 tolerance::jitter(judge_.precision()));
    const auto jittered = [jitter](const at::Tensor& input) {
      at::Tensor copy = input.clone();
      jitter->apply(copy);
      return copy;
    };
    reference_->load(state_.tensors(), index, {.inputs = jittered});
    for (const auto& [key, tensor] : reference_->enter()) {
      if (kind_of(key) != Kind::Slot) jitter->apply(tensor);
    }
  }

  Trial* trial_;
  Question question_;
  int probes_ = 1;  ///< of the step being judged
  std::int64_t entered_ = 0;
  std::int64_t taken_ = 0;
  bool abstains_ = false;
  bool aftermath_ = false;
  std::set<std::int64_t> equal_on_;  ///< sizes of batch
  TrainingConfig config_;
  std::unique_ptr<Training> candidate_;
  std::unique_ptr<ReferenceTraining> reference_;
  Judge judge_;
  Narrowing narrowing_;
  Snapshot state_;  ///< the candidate's, as it left the last step
  Snapshot probe_;
};

}  // namespace

Judgement check_in_lockstep(Trial& trial, Question question) {
  TrainingConfig config = trial.config;
  if (question == Question::Logic) config.storage = Precision::Float64;
  Lockstep both(trial, config, question);
  for (std::int64_t index = 0; index < trial.steps && !both.done(); ++index) {
    trial.progress(fmt::format("{}, step {} of {}", name_of(question), index + 1, trial.steps));
    both.step(index);
    const bool due = question != Question::Backward && (index == kEarlyEvaluation || index + 1 == trial.steps);
    if (due && !both.done()) both.evaluate(index);
  }
  if (const Narrowing& found = both.narrowing(); !found.operators().empty()) {
    trial.notes.push_back(fmt::format("The float64 run is narrowed to {} by {}, which lowers the resolution.",
                                      name_of(found.coarsest()), fmt::join(found.operators(), ", ")));
  }
  const Judgement found = both.judgement();
  return found.finding && trial.aftermath && !trial.parted ? both.with_aftermath(found, trial.steps) : found;
}

}  // namespace lockstep
