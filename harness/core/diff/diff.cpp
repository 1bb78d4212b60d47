#include "harness/core/diff/diff.hpp"

#include <fmt/format.h>

#include <chrono>

#include "harness/core/diff/runner.hpp"
#include "harness/core/diff/timing.hpp"
#include "harness/core/diff/warnings.hpp"
#include "harness/core/engine/account.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {
namespace {

/// Whether its ranks hold parameters of their own, as flat shards are, or replicas that drift apart.
bool has_ranks_apart(const Trace& trace) {
  if (trace.header().setup.replicas < 2) return false;
  return std::ranges::any_of(trace.read(trace.header().steps - 1).taken, [](const auto& item) {
    return kind_of(item.first) == Kind::Replica && kind_of(Key::parse(item.first).name) == Kind::Parameter;
  });
}

bool starts_apart(const CaseResult& result) {
  return result.finding && (result.finding->cause == Cause::InitialStateDiffers ||
                            (result.finding->cause == Cause::InputsDiffer && result.finding->step == 0));
}

class Diff {
 public:
  Diff(const Side& reference, const Side& candidate, const DiffOptions& options)
      : options_(&options),
        runner_({.steps = options.steps,
                 .seed = options.seed,
                 .strict = options.compare.strict,
                 .looks_ahead = options.looks_ahead,
                 .starting = options.starting}),
        leader_(runner_.source(candidate, nullptr, [this](const Run&) { return reruns_; })),
        follower_(runner_.source(reference, &leader_, [this](const Run&) { return reruns_; })) {}

  CaseResult run(const Side& reference, const Side& candidate) {
    std::vector<std::string> warnings = warnings_from(leader_.trace());
    if (has_ranks_apart(leader_.trace()) && has_ranks_apart(follower_.trace())) {
      for (StoredSource* side : {&leader_, &follower_}) side->unfold(side->trace().header().setup.replicas);
    }
    CaseResult result = judge();
    if (passes(result.verdict)) require_equal_lengths(reference, result);
    if (const std::optional<std::string>& output = runner_.failure_ahead()) {
      const std::string text = output->substr(0, output->find_last_not_of('\n') + 1);
      result.unjudged.push_back(
          {Omission::Check, "the search for another training",
           "the candidate failed after the judged steps. " + last_words(text.substr(text.rfind('\n') + 1))});
    }
    const Demands demands{.max_resolution = options_->max_resolution, .allowed = options_->allowed};
    close_account(demands, result);
    if (passes(result.verdict) && options_->timed) {
      add_speed(runner_, reference, candidate, leader_.trace(), result);
      close_account(demands, result);
    }
    if (!result.finding) result.warnings = std::move(warnings);
    describe_environment(result);
    return result;
  }

 private:
  CaseResult compare() {
    CompareOptions options = options_->compare;
    options.progress = [this](const std::string& doing) {
      throw_if_interrupted();
      options_->compare.progress(doing);
    };
    return compare_traces(follower_, leader_, options);
  }

  CaseResult judge() {
    if (CaseResult result = compare(); starts_apart(result)) {
      result.finding->advice = advice_on_starting_alike(result.finding->cause);
      return result;
    }
    reruns_ = true;
    return compare();
  }

  [[nodiscard]] std::string advice_on_starting_alike(Cause cause) const {
    const std::string seed = options_->seed || !options_->steps ? "" : " If the script sets no seed, add --seed 0.";
    if (cause == Cause::InitialStateDiffers) {
      return "Both sides must start from the same weights. Load one checkpoint, or call torch.manual_seed before the "
             "model is built, and build it before you stack, wrap or shard it." +
             seed;
    }
    return "Both sides must take the same samples in each step. Seed the data and its sampler alike, keep the batch "
           "over all ranks and micro-batches the same, and use one kind of sampler: a DistributedSampler also works "
           "with num_replicas=1 and rank=0." +
           seed;
  }

  /// The follower stops where its leader did, so only a run of its own shows whether it would have gone on.
  void require_equal_lengths(const Side& reference, CaseResult& result) {
    const Header& led = leader_.trace().header();
    std::int64_t steps = follower_.trace().header().steps;
    if (steps == led.steps && led.steps < led.asked)
      steps = runner_.source(reference, nullptr, [](const Run&) { return false; }).trace().header().steps;
    if (steps == led.steps) return;
    withdraw(result, Verdict::Inconclusive,
             fmt::format("The candidate takes {}, and the reference {}.", so_many(led.steps, "step"), steps));
  }

  void describe_environment(CaseResult& result) {
    const Named<std::string>& facts = leader_.trace().header().env;
    for (const auto& [theirs, own] : {std::pair{"torch", "libtorch"}, {"threads", "threads"}, {"gpu", "gpu"}}) {
      if (const std::string* value = facts.find(theirs)) result.environment.set(own, *value);
    }
    result.environment.set("reference_torch", follower_.trace().header().env["torch"]);
  }

  const DiffOptions* options_;
  bool reruns_ = false;  ///< not until the first run of each side has shown that they start alike
  Runner runner_;
  StoredSource leader_;
  StoredSource follower_;
};

}  // namespace

CaseResult diff_trainings(const Side& reference, const Side& candidate, const DiffOptions& options) {
  const auto began = std::chrono::steady_clock::now();
  CaseResult result;
  try {
    result = Diff(reference, candidate, options).run(reference, candidate);
  } catch (const std::exception& error) {
    result = {.verdict = Verdict::Error, .reason = error.what()};
  }
  throw_if_interrupted();
  result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  return result;
}

}  // namespace lockstep
