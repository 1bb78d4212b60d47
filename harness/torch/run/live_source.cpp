#include "harness/torch/run/live_source.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/core/judge/margins.hpp"
#include "harness/torch/run/narrowing.hpp"
#include "harness/torch/train/jitter.hpp"
#include "harness/torch/train/records.hpp"
#include "harness/torch/train/registry.hpp"
#include "harness/torch/train/thread_count.hpp"

namespace lockstep {
namespace {

/// The same as the modes' first loss scale, which keeps float16's small gradients from vanishing.
constexpr double kLossScale = 128;

/// Turns the tensors of a `Held` training into records.
template <class Base, class Held>
class Live : public Base {
 public:
  Live(const TrainingConfig& config, const Run& run, bool strict, bool watched,
       const std::function<std::unique_ptr<Held>(const TrainingConfig&)>& make)
      : watched_(watched && config.storage == Precision::Float64) {
    // A narrow model runs faster on one thread. The other runs keep the threads that production has.
    if (run.float64 && !run.cuts && config.size == Size::Small) threads_.emplace(1);
    if (strict) strict_.emplace(Determinism::Level::Strict);
    training_ = make(config);
  }

  Record enter() override { return as_record(training_->enter()); }
  Record step() override {
    return as_record(run([&] { return training_->step(); }));
  }
  Record evaluate() override {
    return as_record(run([&] { return training_->evaluate(); }));
  }
  [[nodiscard]] Narrowed narrowed() const override { return narrowing_.found(); }
  [[nodiscard]] bool records_last() const override { return false; }

 protected:
  [[nodiscard]] Held& training() const { return *training_; }
  void watch(bool watched) { watched_ = watched; }
  Tensors run(const std::function<Tensors()>& work) { return watched_ ? narrowing_.watch(work) : work(); }

 private:
  std::optional<ThreadCount> threads_;
  std::optional<Determinism> strict_;
  std::unique_ptr<Held> training_;
  bool watched_;
  Narrowing narrowing_;
};

class LiveFollower final : public Live<Follower, ReferenceTraining> {
 public:
  LiveFollower(const TrainingConfig& config, const Run& run, LiveSource::Watch watch)
      : Live(config, run, /*strict=*/false, /*watched=*/false, registry().reference),
        device_(config.device),
        seed_(config.seed),
        watch_(config.storage == Precision::Float64 && !run.cuts ? watch : LiveSource::Watch::None),
        cuts_(run.cuts),
        update_moves_buffers_(config.scenario.after_update),
        model_(training().enter()) {}

  void load(const Record& state, std::int64_t step, const Variation& variation) override {
    probing_ = variation.probe > 0;
    watch(watch_ == LiveSource::Watch::All || (watch_ == LiveSource::Watch::Enough && probing_));
    const auto jitter = std::make_shared<Jitter>(Jitter::of_probe(seed_, step, variation));
    const auto rounds_updates = [](const auto& item) { return item.second.precision() >= Precision::Float16; };
    passes_only_ = !update_moves_buffers_ && (cuts_ ? std::ranges::none_of(state, rounds_updates) : probing_);
    const auto needed = [&](const std::string& key) { return !passes_only_ || kind_of(key) != Kind::OptimizerState; };
    training().load(taken_from(only(state, needed)), step,
                    {.inputs = [jitter](const at::Tensor& input) { return jitter->applied_to(input); },
                     .lowered = variation.lowered,
                     .loss_scale = variation.loss_scale * (variation.lowered ? kLossScale : 1),
                     .passes_only = passes_only_,
                     .probe = probing_,
                     .cuts = cuts_ ? std::optional(variation.reach) : std::nullopt});
    if (variation.jitter == 0) return;
    for (const auto& [key, tensor] : training().enter()) {
      if (kind_of(key) != Kind::OptimizerState) jitter->apply(tensor);
    }
  }

  Record follow(const Record& leader) override {
    const auto needed = [&](const std::string& key) {
      return (!passes_only_ && (key.starts_with("grad/") || key.find("/evaluation-") != std::string::npos)) ||
             key.starts_with("cut/");
    };
    const Tensors given = taken_from(only(leader, needed));
    const Tensors own = run([&] { return training().follow(given); });
    if (!probing_) return as_record(own);
    Tensors measured;  // the rest need not leave its device
    for (const auto& [key, tensor] : own) {
      if (tolerance::is_measured(kind_of(key))) measured.set(key, tensor);
    }
    return as_record(measured);
  }

 private:
  /// Counts and other whole numbers are read on the host.
  [[nodiscard]] Tensors taken_from(const Record& record) const {
    Tensors tensors = as_tensors_like(record, model_);
    Tensors wanted;
    for (const auto& [key, tensor] : tensors) {
      if (tensor.is_floating_point() && tensor.dim() > 0) wanted.set(key, tensor);
    }
    tensors.merge(on_device(wanted, device_));
    return tensors;
  }

  at::Device device_;
  std::int64_t seed_;
  LiveSource::Watch watch_;
  bool cuts_;
  bool update_moves_buffers_;
  Tensors model_;
  bool probing_ = false;
  bool passes_only_ = false;  ///< a probe measures nothing that the update changes, and the layers only one in 16 bits
};

}  // namespace

LiveSource::LiveSource(TrainingConfig config, MakeCandidate make_candidate, Progress progress, Watch watch)
    : config_(std::move(config)),
      make_candidate_(std::move(make_candidate)),
      progress_(std::move(progress)),
      watch_(watch) {}

TrainingConfig LiveSource::config_for(const Run& run) const {
  TrainingConfig config = config_;
  if (run.float64) config.storage = Precision::Float64;
  config.cuts = run.cuts;
  return config;
}

bool LiveSource::repeats_only_if_strict() const {
  return determinism_.exceptions().empty() && !determinism_.only_if_strict().empty();
}

std::unique_ptr<Trainer> LiveSource::lead(const Run& run) {
  return std::make_unique<Live<Trainer, Training>>(config_for(run), run, run.repeat > 0 && repeats_only_if_strict(),
                                                   run.repeat == 0 && watch_ != Watch::None, make_candidate_);
}

std::unique_ptr<Follower> LiveSource::follow(const Run& run) {
  return std::make_unique<LiveFollower>(config_for(run), run, watch_);
}

std::optional<Judgement> LiveSource::audit(std::int64_t steps) {
  if (config_.modes.empty()) return std::nullopt;
  TrainingConfig config = config_;
  config.audited = true;
  const std::unique_ptr<Training> candidate = make_candidate_(config);
  Judgement result;
  for (std::int64_t index = 0; index < steps && !result.finding; ++index) {
    progress_(fmt::format("kernels, step {} of {}", index + 1, steps));
    candidate->enter();
    candidate->step();
    result = candidate->audited();
  }
  return result;
}

std::string LiveSource::why_unrepeatable() const {
  if (determinism_.exceptions().empty()) return "";
  return fmt::format("{} has no deterministic kernel", fmt::join(determinism_.exceptions(), ", "));
}

std::vector<std::string> LiveSource::notes() const {
  std::vector<std::string> notes;
  if (repeats_only_if_strict()) {
    notes.push_back(
        fmt::format("The backward pass of {} does not repeat by default, so repeatability was checked with attention's "
                    "deterministic algorithm.",
                    fmt::join(determinism_.only_if_strict(), ", ")));
  }
  for (const std::string& warning : determinism_.warnings()) notes.push_back("LibTorch warns: " + warning);
  return notes;
}

}  // namespace lockstep
