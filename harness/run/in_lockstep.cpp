#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/data/hash.hpp"
#include "harness/judge/judge.hpp"
#include "harness/judge/tolerance.hpp"
#include "harness/run/narrowing.hpp"
#include "harness/run/records.hpp"
#include "harness/run/trial.hpp"
#include "harness/train/registry.hpp"

namespace lockstep {
namespace {

/// An evaluation follows this step as well as the last, so that the steps after it show what it left behind.
constexpr std::int64_t kEarlyEvaluation = 1;

bool holds_state(const std::string& key) { return is_state(kind_of(key)); }

bool has_measured_noise(const std::string& key) { return tolerance::is_measured(kind_of(key)); }

/// Moves each element by a few eps at random, as rounding might have.
class Jitter {
 public:
  Jitter(const Job& job, std::int64_t step, Precision precision)
      : generator_(at::detail::createCPUGenerator(stream_key(job.seed, Purpose::Jitter, step))),
        size_(tolerance::jitter(precision)) {
    factors_ = at::empty({2 * kWindow}, job.dtype()).uniform_(1 - size_, 1 + size_, generator_).to(job.device);
  }

  /// Drawing a number for every weight would cost more than the comparison, so tensors take windows of one draw.
  void apply(const at::Tensor& tensor) {
    if (!tensor.is_floating_point()) return;
    const auto start = static_cast<std::int64_t>(generator_.get<at::CPUGeneratorImpl>()->random() % kWindow);
    const std::int64_t count = tensor.numel();
    const at::Tensor window = factors_.narrow(0, start, std::min(count, kWindow));
    const at::Tensor all = count <= kWindow ? window : window.repeat({(count / kWindow) + 1}).narrow(0, 0, count);
    tensor.detach().mul_(all.view(tensor.sizes()));
  }

 private:
  static constexpr std::int64_t kWindow = 20'011;  // a prime, so that no tensor's rows line up with it

  at::Generator generator_;
  double size_;
  at::Tensor factors_;
};

class Lockstep {
 public:
  Lockstep(Trial& trial, const Job& job, const std::string& name)
      : trial_(&trial),
        job_(job),
        candidate_(trial.make_candidate(job)),
        reference_(registry().reference(job)),
        judge_(name,
               {.storage = job.storage, .arithmetic = job.storage == Precision::Float64 ? job.storage : job.arithmetic},
               {.statistics_per_replica = job.contract.batch_norm_shards > 1}) {}

  void step(std::int64_t index) {
    enter(index);
    if (judge_.done()) return;
    const Tensors led = watched([&] { return candidate_->step(); });
    const Tensors followed = follow(index, [&] { return reference_->follow(led); });
    const Trial::Overhead overhead(*trial_);
    judge_.step(index, {state_.record(), as_record(followed), as_record(led), probe_.record()});
    state_.take(led, holds_state);
  }

  void evaluate(std::int64_t index) {
    const Tensors led = watched([&] { return candidate_->evaluate(); });
    const Tensors followed = follow(index + 1, [&] { return reference_->evaluate(); });
    const Trial::Overhead overhead(*trial_);
    judge_.evaluation(index, {{}, as_record(followed), as_record(led), probe_.record()});
  }

  [[nodiscard]] const Judge& judge() const { return judge_; }
  [[nodiscard]] const Narrowing& narrowing() const { return narrowing_; }

 private:
  void enter(std::int64_t index) {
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
    if (job_.storage != Precision::Float64) return work();
    Tensors results = narrowing_.watch(work);
    judge_.narrow(narrowing_.coarsest());
    return results;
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
      reference_->load(state_.tensors(), index, nullptr);
    }
    return work();
  }

  void load_jittered(std::int64_t index) {
    const Trial::Overhead overhead(*trial_);
    const auto jitter = std::make_shared<Jitter>(job_, index, judge_.precision());
    reference_->load(state_.tensors(), index, [jitter](const at::Tensor& input) {
      at::Tensor copy = input.clone();
      jitter->apply(copy);
      return copy;
    });
    for (const auto& [key, tensor] : reference_->enter()) {
      if (kind_of(key) != Kind::Slot) jitter->apply(tensor);
    }
  }

  Trial* trial_;
  Job job_;
  std::unique_ptr<Trainer> candidate_;
  std::unique_ptr<Follower> reference_;
  Judge judge_;
  Narrowing narrowing_;
  Snapshot state_;  ///< the candidate's, as it left the last step
  Snapshot probe_;
};

}  // namespace

Judgement check_in_lockstep(Trial& trial, const std::string& name, Precision storage) {
  Job job = trial.job;
  job.storage = storage;
  Lockstep both(trial, job, name);
  for (std::int64_t index = 0; index < trial.steps && !both.judge().done(); ++index) {
    trial.progress(fmt::format("{}, step {} of {}", name, index + 1, trial.steps));
    both.step(index);
    if (!both.judge().done() && (index == kEarlyEvaluation || index + 1 == trial.steps)) both.evaluate(index);
  }
  if (const Narrowing& found = both.narrowing(); !found.operators().empty()) {
    trial.notes.push_back(fmt::format("The float64 run is narrowed to {} by {}, which lowers the resolution.",
                                      name_of(found.coarsest()), fmt::join(found.operators(), ", ")));
  }
  return both.judge().judgement();
}

}  // namespace lockstep
