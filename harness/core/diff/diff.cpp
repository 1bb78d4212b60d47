#include "harness/core/diff/diff.hpp"

#include <fmt/format.h>

#include <chrono>
#include <nlohmann/json.hpp>

#include "harness/core/diff/long_run.hpp"
#include "harness/core/diff/timing.hpp"
#include "harness/core/diff/warnings.hpp"
#include "harness/core/engine/account.hpp"
#include "harness/core/judge/margins.hpp"
#include "harness/core/rules/trace_pair.hpp"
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

/// Where no step can be skipped, so many are judged in a row without being asked.
constexpr std::int64_t kMostInARow = 100;
/// The logic of a large model is judged at the first weights and the displaced ones, and no further.
constexpr std::int64_t kLogicStepsIfLarge = 2;

bool is_large(const Trace& trace) {
  std::size_t bytes = 0;
  for (const auto& item : trace.read(0).taken) bytes += item.second.bytes();
  return std::cmp_greater(bytes, kLargeStepBytes);
}

Depth depth_needed_by(const CaseResult& first) {
  const auto layers = std::ranges::find(first.checks, kLayersCheck, &Judgement::check);
  return layers != first.checks.end() && passes(layers->verdict) ? Depth::Layers : Depth::Traces;
}

class Diff {
 public:
  Diff(const Side& reference, const Side& candidate, const DiffOptions& options, bool takes_turns)
      : options_(&options),
        runner_({.steps = options.steps,
                 .seed = options.seed,
                 .strict = options.compare.strict,
                 .adopts_inputs = options.allowed.contains(Omission::Inputs),
                 .adopts_state = options.allowed.contains(Omission::InitialState),
                 .looks_ahead = options.looks_ahead,
                 .timeout = options.timeout,
                 .takes_turns = takes_turns,
                 .starting = options.starting,
                 .progress = options.compare.progress}),
        pair_{.runner = &runner_, .reference = &reference, .candidate = &candidate, .compare = options.compare},
        leader_(runner_.source(candidate, homes_, nullptr, [this](const Run& run) { return wants(run); })),
        follower_(runner_.source(reference, homes_, &leader_, [this](const Run& run) { return wants(run); })) {
    pair_.compare.progress = [this](const std::string& doing) {
      throw_if_interrupted();
      options_->compare.progress(doing);
    };
    pair_.deepest = options.judges_logic ? Depth::Logic : Depth::Layers;
    pair_.takes_turns = !runner_.company().is_empty();
  }

  /// Nothing, if it must begin again and judge all its steps in a row.
  std::optional<CaseResult> run() {
    const bool in_a_row = options_->steps && options_->until <= kMostInARow;
    if (goes_on() && !can_skip_steps() && in_a_row) return std::nullopt;
    if (!pair_.takes_turns) warnings_.read_up_to(kMostSteps, leader_.trace());
    const bool unfolds = have_ranks_apart();
    if (unfolds) {
      pair_.unfolded = leader_.trace().header().setup.replicas;
      for (StoredSource* side : {&leader_, &follower_}) side->unfold(pair_.unfolded);
    }
    CaseResult result = judge();
    if (have_ranks_apart() != unfolds) throw Crowded{};  // NOLINT(bugprone-std-exception-baseclass): see Crowded
    std::vector<std::string> warnings = warnings_.of(leader_.trace().header());
    if (passes(result.verdict)) require_equal_lengths(result);
    if (const std::optional<std::string>& output = runner_.failure_ahead()) {
      const std::string text = output->substr(0, output->find_last_not_of('\n') + 1);
      result.unjudged.push_back(
          {Omission::Check, "the search for another training",
           "the candidate failed after the judged steps. " + last_words(text.substr(text.rfind('\n') + 1))});
    }
    add_what_was_left_out(result);
    const Demands demands{.max_resolution = options_->max_resolution, .allowed = options_->allowed};
    close_account(demands, result);
    if (passes(result.verdict) && goes_on()) {
      LongRunResult whole = can_skip_steps() ? judge_later_steps(demands, result) : LongRunResult{.result = result};
      if (!whole.has_later_steps && in_a_row) return std::nullopt;
      result = std::move(whole.result);
      if (!whole.has_later_steps) result.unjudged.push_back(later_steps_unjudged());
      close_account(demands, result);
    }
    if (passes(result.verdict) && options_->timed) {
      add_speed(runner_, *pair_.reference, *pair_.candidate, leader_.trace().header(),
                runner_.company().is_allowed() && can_skip_steps(), result);
      close_account(demands, result);
    }
    if (!result.finding) result.warnings = std::move(warnings);
    describe_environment(result);
    return result;
  }

 private:
  [[nodiscard]] bool wants(const Run& run) const {
    return reruns_ && ((options_->judges_logic && why_no_logic_ == nullptr) || !run.leader().float64);
  }
  bool have_ranks_apart() { return has_ranks_apart(leader_.trace()) && has_ranks_apart(follower_.trace()); }
  bool has_quantised_state() {
    return leader_.trace().header().declares.contains(declared::kQuantisedState) ||
           follower_.trace().header().declares.contains(declared::kQuantisedState);
  }
  std::int64_t first_steps() { return leader_.trace().header().start + leader_.trace().header().steps; }
  bool goes_on() {
    return options_->until > first_steps() && leader_.trace().header().steps == leader_.trace().header().asked;
  }
  bool can_skip_steps() {
    return leader_.trace().header().declares.contains(declared::kSkipsSteps) &&
           follower_.trace().header().declares.contains(declared::kSkipsSteps);
  }

  LongRunResult judge_later_steps(const Demands& demands, const CaseResult& first) {
    const Depth depth = depth_needed_by(first);
    // A follower that takes over every cut is no plain run where the sides hold other quantities at some. Code that is
    // compiled with the search for cuts in it is not the code that ships, and nor is one without its graphs.
    const bool plain_with_cuts = !follower_.holds({.cuts = true, .variation = {.reach = 1}}) &&
                                 !follower_.holds({.float64 = true, .cuts = true, .variation = {.reach = 1}}) &&
                                 !leader_.trace().header().declares.contains(declared::kCompiled) &&
                                 !(leader_.holds({.cuts = true}) &&
                                   leader_.trace_of({.cuts = true})->header().declares.contains(declared::kGraphless));
    for (const auto& home : {homes_.leader, homes_.follower}) std::filesystem::remove_all(home);
    return judge_long_run(pair_,
                          {.first = first_steps(),
                           .until = options_->until,
                           .depth = depth,
                           .cuts_in_default = depth == Depth::Layers && plain_with_cuts,
                           .demands = demands},
                          first);
  }

  Unjudged later_steps_unjudged() {
    const char* why = can_skip_steps()
                          ? "the training carries something from step to step that the reference cannot take "
                            "over, such as a recurrent state or an environment"
                          : "a C++ Recorder takes every step from its leader";
    return {Omission::Steps, fmt::format("the steps from {} on", first_steps()),
            fmt::format("{}, so no step can be skipped. --steps {} judges them all", why, options_->until)};
  }

  CaseResult judge() {
    CompareOptions options = pair_.compare;
    options.most_steps = 1;
    const auto reach = [this](std::int64_t index) {
      warnings_.read_up_to(index, leader_.trace());
      return true;
    };
    if (pair_.takes_turns) options.turns = {.reach = reach, .release = [] {}};
    if (CaseResult result = compare_traces(follower_, leader_, options); starts_apart(result)) {
      if (result.finding->cause == Cause::InputsDiffer) look_for_warm_up();
      result.finding->advice = advice_on_starting_alike(result.finding->cause);
      return result;
    }
    reruns_ = true;
    if (TracePair{follower_.trace().header(), leader_.trace().header()}.one_has_fp8())
      why_no_logic_ = "FP8 would round in float64 too";
    if (has_quantised_state()) {
      why_no_logic_ = "an optimizer with quantised state has no float64";
      pair_.compare.tolerances.push_back({.keys = "optim/*", .gap = tolerance::kQuantisedState});
      options.tolerances = pair_.compare.tolerances;
    }
    if (why_no_logic_ != nullptr) pair_.deepest = Depth::Layers;
    options.most_steps = kMostSteps;
    if (options.turns) options.turns->release = [this] { runner_.company().release(); };
    if (leader_.trace().header().asked > kLogicStepsIfLarge && is_large(leader_.trace()))
      runner_.shorten_logic(options.logic.steps = kLogicStepsIfLarge);
    options.logic.done = [this] {
      if (!runner_.company().is_alive(homes_.leader / "")) runner_.company().release();
      for (const auto& home : {homes_.leader, homes_.follower})
        std::filesystem::remove_all(home / Run{.float64 = true}.folder());
    };
    CaseResult result = compare_traces(follower_, leader_, options);
    if (result.finding && result.finding->cause == Cause::InputsDiffer)
      result.finding->advice += offer(Omission::Inputs, "draw other samples");
    return result;
  }

  /// A loop may also clear gradients that it has added up elsewhere, so passes count as a warm-up only once the sides
  /// have turned out to take other samples.
  void look_for_warm_up() {
    for (const auto& [side, source] : {std::pair{pair_.candidate, &leader_}, {pair_.reference, &follower_}}) {
      if (const std::string* passes = source->trace().header().env.find("warm_up");
          passes != nullptr && side->warm_up == 0)
        throw Habit{.side = side,
                    .warm_up = std::stoll(*passes)};  // NOLINT(bugprone-std-exception-baseclass): see Habit
    }
  }

  void add_what_was_left_out(CaseResult& result) {
    const auto add = [&](Omission kind, const char* what, const char* why) {
      result.unjudged.push_back({kind, what, why});
    };
    if (!options_->judges_logic) add(Omission::Check, "the logic", "you gave --no-logic");
    if (has_quantised_state())
      add(Omission::Rounded, "optim/*", "that is stored quantised, so it was judged down to an error of 5%");
    if (why_no_logic_ != nullptr) add(Omission::Check, "the logic", why_no_logic_);
    if (options_->allowed.contains(Omission::Inputs))
      add(Omission::Inputs, "the choice of samples", "the reference trained on the candidate's inputs and targets");
    if (options_->allowed.contains(Omission::InitialState))
      add(Omission::InitialState, "the initialisation", "the reference started from the candidate's state");
    if (result.finding && options_->allowed.contains(Omission::Inputs)) {
      result.notes.emplace_back(
          "The reference got the candidate's inputs to the model, and its targets in the loss. It keeps whatever else "
          "the loop has computed from its own batch beforehand, such as a count of tokens.");
    }
    for (const Side* side : {pair_.reference, pair_.candidate}) {
      if (side->warm_up == 0) continue;
      result.notes.push_back(fmt::format("Judged from the end of a warm-up, in which {} drops the gradients of {}.",
                                         side->label,
                                         side->warm_up == 1 ? "one pass" : fmt::format("{} passes", side->warm_up)));
    }
  }

  [[nodiscard]] std::string offer(Omission kind, const char* what) const {
    return options_->allowed.contains(kind)
               ? ""
               : fmt::format(" If they are meant to {}, add --allow {}.", what, name_of(kind));
  }

  [[nodiscard]] std::string advice_on_starting_alike(Cause cause) const {
    const std::string seed = options_->seed || !options_->steps ? "" : " If the script sets no seed, add --seed 0.";
    if (cause == Cause::InitialStateDiffers) {
      return "Both sides must start from the same weights. Load one checkpoint, or call torch.manual_seed before the "
             "model is built, and build it before you stack, wrap or shard it." +
             seed + offer(Omission::InitialState, "start apart");
    }
    return "Both sides must take the same samples in each step. Seed the data and its sampler alike, keep the batch "
           "over all ranks and micro-batches the same, and use one kind of sampler: a DistributedSampler also works "
           "with num_replicas=1 and rank=0." +
           seed + offer(Omission::Inputs, "draw other samples");
  }

  /// The follower stops where its leader did, so only a run of its own shows whether it would have gone on.
  void require_equal_lengths(CaseResult& result) {
    const Header& led = leader_.trace().header();
    std::int64_t steps = follower_.trace().header().steps;
    if (steps == led.steps && led.steps < led.asked) {
      StoredSource alone =
          runner_.source(*pair_.reference, runner_.new_homes(), nullptr, [](const Run&) { return false; });
      runner_.company().release();
      for (steps = 0; alone.trace().has_step(steps);) ++steps;
    }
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
    if (const std::string* used = follower_.trace().header().env.find(kSwitchedOff)) {
      const bool compiled = leader_.trace().header().declares.contains(declared::kCompiled);
      result.environment.set(kSwitchedOff, *used + (compiled ? " compile" : ""));
    }
  }

  const DiffOptions* options_;
  bool reruns_ = false;  ///< not until the first run of each side has shown that they start alike
  const char* why_no_logic_ = nullptr;
  Warnings warnings_;
  Runner runner_;
  TrainingPair pair_;
  Homes homes_ = runner_.new_homes();
  StoredSource leader_;
  StoredSource follower_;
};

CaseResult diff_of_all_steps(const Side& reference, const Side& candidate, DiffOptions options, bool takes_turns) {
  if (std::optional<CaseResult> result = Diff(reference, candidate, options, takes_turns).run())
    return *std::move(result);
  options.steps = std::exchange(options.until, 0);
  return Diff(reference, candidate, options, takes_turns).run().value();
}

/// Functions share one process, so they cannot be alive at once.
CaseResult diff_as_fits(const Side& reference, const Side& candidate, const DiffOptions& options) {
  try {
    return diff_of_all_steps(reference, candidate, options, reference.is_command && candidate.is_command);
  } catch (const Crowded&) {
    options.starting("the runs cannot be judged side by side, so they go one after the other, by way of the disk");
    // If it fails by itself, the user need not wait for the candidate's trace to hear so.
    Runner({.seed = options.seed, .timeout = options.timeout, .starting = options.starting}).time(reference, 1, 1, "");
    return diff_of_all_steps(reference, candidate, options, /*takes_turns=*/false);
  }
}

CaseResult diff_with_habits(Side reference, Side candidate, const DiffOptions& options) {
  for (;;) {
    try {
      return diff_as_fits(reference, candidate, options);
    } catch (const Habit& habit) {
      Side& side = habit.side == &reference ? reference : candidate;
      side.by_hand = side.by_hand || habit.by_hand;
      side.warm_up += habit.warm_up;
    }
  }
}

}  // namespace

CaseResult diff_trainings(const Side& reference, const Side& candidate, const DiffOptions& options) {
  const auto began = std::chrono::steady_clock::now();
  CaseResult result;
  try {
    result = diff_with_habits(reference, candidate, options);
  } catch (const std::exception& error) {
    result = {.verdict = Verdict::Error, .reason = error.what()};
  }
  throw_if_interrupted();
  result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  return result;
}

}  // namespace lockstep
