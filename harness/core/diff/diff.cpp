#include "harness/core/diff/diff.hpp"

#include <fmt/format.h>

#include <chrono>

#include "harness/core/diff/runner.hpp"
#include "harness/core/diff/timing.hpp"
#include "harness/core/diff/warnings.hpp"
#include "harness/core/engine/context.hpp"
#include "harness/core/engine/waivers.hpp"
#include "harness/core/judge/margins.hpp"
#include "harness/core/system/wording.hpp"
#include "harness/core/trace/layout.hpp"

namespace lockstep {
namespace {

/// Past this size of its initial state, a model's reruns in float64 cost more than all the others together.
constexpr std::uintmax_t kLargeModelBytes = 100'000'000;

/// How many of the checks get their runs.
enum class Effort : std::uint8_t { Traces, Layers, All };

bool is_sharp(const CaseResult& result) {
  return passes(result.verdict) && result.working && result.working->by_layers &&
         result.working->error <= tolerance::kCoarse;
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
                 .starting = options.starting}),
        leader_(runner_.source(candidate, nullptr, [this](const Run& run) { return wants(run); })),
        follower_(runner_.source(reference, &leader_, [this](const Run& run) { return wants(run); })) {}

  CaseResult run(const Side& reference, const Side& candidate) {
    CaseResult result = judge();
    if (passes(result.verdict)) require_equal_lengths(reference, result);
    if (passes(result.verdict)) limit(result);
    if (!result.finding) result.warnings = warnings_from(leader_.trace());
    if (passes(result.verdict) && options_->timed) add_speed(runner_, reference, candidate, leader_.trace(), result);
    describe_environment(result);
    return result;
  }

 private:
  [[nodiscard]] bool wants(const Run& run) const {
    return effort_ == Effort::All || (effort_ == Effort::Layers && run.cuts);
  }

  CaseResult compare(Effort effort) {
    effort_ = effort;
    CompareOptions options = options_->compare;
    options.progress = [this](const std::string& doing) {
      throw_if_interrupted();
      options_->compare.progress(doing);
    };
    return compare_traces(follower_, leader_, options);
  }

  CaseResult judge() {
    const bool large = std::filesystem::file_size(layout::file_of(leader_.trace().folder(), -1)) > kLargeModelBytes;
    CaseResult result = compare(large ? Effort::Layers : Effort::Traces);
    if (starts_apart(result)) {
      result.finding->advice = advice_on_starting_alike(result.finding->cause);
      return result;
    }
    if (!large || !(is_sharp(result) || result.finding)) return compare(Effort::All);
    if (!result.finding)
      result.notes.emplace_back("The layers settled it, so this large model was not rerun in float64.");
    return result;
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

  void limit(CaseResult& result) {
    const bool logic_passed = std::ranges::any_of(
        result.checks, [](const Judgement& check) { return check.check == kLogicCheck && passes(check.verdict); });
    const bool spared = logic_passed && leader_.trace().header().declares.contains(declared::kCompiled) &&
                        result.working && result.working->precision > Precision::Float32;
    if (spared && result.working->error > tolerance::kCoarse) {
      result.notes.push_back(fmt::format(
          "No layer can be seen inside compiled code, so the pass is coarse in {}. The same code, compiled, "
          "passed in float64.",
          name_of(result.working->precision)));
    }
    const bool by_default = options_->steps && !spared && !options_->max_resolution;
    limit_resolution(by_default ? tolerance::kCoarse : options_->max_resolution, result);
  }

  void describe_environment(CaseResult& result) {
    const Named<std::string>& facts = leader_.trace().header().env;
    for (const auto& [theirs, own] : {std::pair{"torch", "libtorch"}, {"threads", "threads"}, {"gpu", "gpu"}}) {
      if (const std::string* value = facts.find(theirs)) result.environment.set(own, *value);
    }
    result.environment.set("reference_torch", follower_.trace().header().env["torch"]);
  }

  const DiffOptions* options_;
  Effort effort_ = Effort::All;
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
