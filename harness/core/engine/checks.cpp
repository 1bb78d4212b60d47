#include "harness/core/engine/checks.hpp"

#include <fmt/format.h>

#include "harness/core/engine/driver.hpp"
#include "harness/core/engine/early_rounding.hpp"
#include "harness/core/engine/layers.hpp"
#include "harness/core/engine/verdict.hpp"
#include "harness/core/judge/margins.hpp"
#include "harness/core/rules/drift_rules.hpp"
#include "harness/core/system/process.hpp"

namespace lockstep {
namespace {

/// Whether a side has a run. If not, that is noted.
bool has(CheckContext& context, Source* side, const Run& run) {
  const bool offered = side->offers(run);
  if (!offered) context.lacks(*side, run);
  return offered;
}

bool can_probe(CheckContext& context, const Run& run) {
  Run probe = run;
  probe.variation.probe = 1;
  return context.in_lockstep && has(context, context.reference, run) && has(context, context.reference, probe);
}

TracePair pair_of(const CheckContext& context, bool float64) {
  const Header& candidate = context.candidate->trace_of({.float64 = float64})->header();
  return {.reference = context.reference->trace_of({.float64 = float64})->header(),
          .candidate = candidate,
          .strict = context.strict};
}

std::unique_ptr<Drive> under_probes(CheckContext& context, const Walk& walk) {
  context.candidate->rewind({.float64 = walk.float64});
  const Setup& setup = context.setup;
  Formats formats = setup.formats;
  if (walk.float64) formats.storage = Precision::Float64;
  if (formats.storage == Precision::Float64) formats.arithmetic = Precision::Float64;
  const std::shared_ptr<Rules> rules =
      setup.own_loop
          ? std::make_shared<OwnLoopRules>(pair_of(context, walk.float64),
                                           [&](std::int64_t index) { return early_rounding(context, index); })
          : std::make_shared<ProbedRules>(setup.statistics_per_replica);
  return drive(
      context, walk,
      Judge(walk.check, formats, rules,
            {.tolerances = context.tolerances, .replicas = setup.replicas, .has_trained = context.has_trained}));
}

/// `steer` may take the drive through its steps.
Judgement under_drift(CheckContext& context, Walk walk, const std::function<void(Drive&)>& steer = [](Drive&) {}) {
  const bool float64 = walk.float64;
  context.candidate->rewind({.float64 = float64});
  walk.probed = false;
  const TracePair pair = pair_of(context, float64);
  const auto read = [&](std::int64_t step) {
    return Sides{.reference = context.reference->trace_of({.float64 = float64})->read(step).taken,
                 .candidate = context.candidate->trace_of({.float64 = float64})->read(step).taken};
  };
  const auto rules = std::make_shared<DriftRules>(pair, read(-1), read(0));
  const std::unique_ptr<Drive> driven =
      drive(context, walk,
            Judge(walk.check, rules->formats(), rules,
                  {.tolerances = context.tolerances,
                   .replicas = context.setup.replicas,
                   .gradients_seen = rules->sees_gradients() || !rules->sees_parameters(),
                   .updates_seen = rules->sees_parameters(),
                   .has_trained = context.has_trained}));
  steer(*driven);
  Judgement found = driven->finish();
  if (!rules->sees_gradients())
    found.omissions.push_back(
        {Omission::Tensors, "grad/*", "neither trace has one, so the resolution is that of the updates"});
  return found;
}

Judgement check_logic(CheckContext& context) try {
  const Walk walk{.check = kLogicCheck, .float64 = true, .most_steps = context.logic.steps};
  Judgement found =
      can_probe(context, {.float64 = true}) ? under_probes(context, walk)->finish() : under_drift(context, walk);
  if (!found.finding && context.logic.steps < context.steps) {
    found.omissions.push_back({Omission::Check,
                               fmt::format("the logic from step {} on", context.start + context.logic.steps),
                               "the model is large, so those steps were judged only in the dtype that it trains in"});
  }
  return found;
} catch (const Exhausted& error) {
  if (!context.reruns) throw;
  throw Exhausted(
      fmt::format("{}\nFloat64 takes twice the room. Judge a smaller batch, or add --no-logic.", error.what()));
}

/// The first line, and the last that names an exception.
std::string without_traceback(const std::string& failure) {
  const std::size_t named = failure.rfind("Error: ");
  const std::size_t line = named == std::string::npos ? named : failure.rfind('\n', named);
  if (line == std::string::npos) return failure;
  const std::size_t begin = failure.find_first_not_of("\n ", line);
  return failure.substr(0, failure.find('\n')) + " " + failure.substr(begin, failure.find('\n', named) - begin);
}

/// A user's own loop was not written to be rerun in float64 or from jittered weights. If that fails, the other checks
/// may still find a divergence, but their silence is no pass.
Judgement if_it_can(const CheckContext& context, const char* check, const std::function<Judgement()>& work) {
  if (!context.reruns) return work();
  std::string why;
  try {
    Judgement found = work();
    if (found.verdict != Verdict::Inconclusive || found.only_open) return found;
    why = found.reason;
  } catch (const Crowded& crowded) {
    if (crowded.all) throw;
    return if_it_can(context, check, work);
  } catch (const Exhausted&) {
    throw;
  } catch (const std::runtime_error& error) {
    why = without_traceback(error.what());
  }
  return {.check = check,
          .verdict = Verdict::Skipped,
          .reason = why,
          .omissions = {{Omission::Rerun, fmt::format("the check '{}'", check), why}}};
}

/// Gradients that agree with the plain code's in the same format, from bit-equal forward passes, are as far from the
/// wider format's as rounding has made them.
void settle_open_gradients(Judgement& end_to_end, const Judgement& backward, CheckContext& context) {
  if (!end_to_end.only_open || !passes(backward.verdict)) return;
  withdraw(end_to_end, Verdict::Equivalent, "");
  end_to_end.open.clear();
  context.notes.push_back(fmt::format(
      "Rounding to {} changes some gradients beyond recognition, as it does with few samples in a batch norm. The "
      "reference under the same rounding has the same gradients.",
      name_of(context.setup.formats.arithmetic)));
}

/// Nothing unless both sides have the runs.
std::optional<LayerRuns> runs_with_cuts(CheckContext& context) {
  const Formats& formats = context.setup.formats;
  const Trace* plain = context.reference->trace_of({});
  const std::optional<LayerRuns> runs =
      layer_runs(formats, plain != nullptr ? plain->header().precision.value_or(formats.storage) : formats.storage);
  const bool offered = runs && context.in_lockstep && has(context, context.candidate, {.cuts = true}) &&
                       has(context, context.reference, runs->truth) && has(context, context.reference, runs->own);
  return offered ? runs : std::nullopt;
}

/// In compiled code, what follows a product shows only in the next one, where rounding hides an error in a small
/// residual branch. The same code without the compiler has every cut, so it is searched for such errors too.
void consult_eager_twin(CheckContext& context, LayerRuns runs, Precision format, Judgement& layers) {
  runs.truth.eager = runs.own.eager = true;
  if (!context.reruns || format <= Precision::Float32 || !context.reference->offers(runs.truth) ||
      !context.candidate->trace_of({})->header().declares.contains(declared::kCompiled))
    return;
  Judgement twin{.verdict = Verdict::Skipped};
  try {
    twin = if_it_can(context, kLayersCheck, [&] { return check_layers(context, runs, format); });
  } catch (const Exhausted&) {
    twin.reason = "they need more room";
  }
  if (twin.finding && twin.finding->location) {
    twin.finding->evidence.emplace_back("That is in the candidate's own code, as it runs without torch.compile.");
    if (passes(layers.verdict)) {
      twin.finding->advice +=
          " Compiled, it shows in no product: either a residual hides it, or the code counts on the compiler's wider "
          "intermediates, and should cast them to float32 itself.";
    }
    layers = std::move(twin);
  } else if (layers.finding && passes(twin.verdict)) {
    layers.finding->evidence.emplace_back("Without torch.compile, the candidate's layers agree.");
  } else if (!passes(twin.verdict)) {
    layers.omissions.push_back({Omission::Check, "the layers without torch.compile",
                                twin.finding ? "its state went wrong first" : twin.reason});
  }
}

/// Equal bits leave nothing for the other checks of that dtype to find. Nor do equal passes in float32.
bool leaves_nothing_to_find(const Judgement& traces) {
  return traces.verdict == Verdict::Identical ||
         (traces.verdict == Verdict::Equivalent && traces.same_passes && traces.precision <= Precision::Float32 &&
          traces.resolution.value_or(INFINITY) <= tolerance::kSharp);
}

/// Judges the traces, and lets the check end to end see each step too while it is there. That stays undone if it
/// seems needless after the first step, or would need more runs than the checks in float64 may yet show to be needed.
Judgement traces_in_turns(CheckContext& context, bool probed, std::optional<Judgement>& end_to_end) {
  return under_drift(context, {.check = kTracesCheck}, [&](Drive& traces) {
    std::unique_ptr<Drive> beside;
    std::int64_t index = 0;
    for (; index < context.steps && !context.diverged; ++index) {
      if (!context.turns.value().reach(index)) context.steps = index;
      if (index == context.steps || !traces.advance()) break;
      const Judgement found = traces.so_far();
      context.diverged = found.finding.has_value();
      if (context.diverged) context.steps = index + 1;
      try {
        if (index == 0 && probed && !leaves_nothing_to_find(found))
          beside = under_probes(context, {.check = kEndToEndCheck, .doubts = false});
        if (beside && beside->advance() && beside->has_given_up()) beside.reset();
      } catch (const Exhausted&) {
        throw;
      } catch (const std::runtime_error&) {
        beside.reset();
      }
    }
    if (beside) end_to_end = beside->finish();
  });
}

void run_each(CheckContext& context, std::vector<Judgement>& checks) {
  const auto note = [&](const Judgement& check) {
    // Later checks matter only if they diverge earlier, or at the same step for a better reason.
    if (check.finding)
      context.steps = std::clamp<std::int64_t>(check.finding->step - context.start + 1, 1, context.steps);
    if (check.finding && check.precision == Precision::Float64) context.wrong_in_float64 = check.finding->step;
    context.diverged = context.diverged || check.finding;
  };
  const auto add = [&](Judgement check) { note(checks.emplace_back(std::move(check))); };
  const bool logic = context.setup.has_float64 && has(context, context.candidate, {.float64 = true}) &&
                     has(context, context.reference, {.float64 = true});
  const bool probed = can_probe(context, {});
  std::optional<Judgement> end_to_end;
  if (context.turns) {
    add(traces_in_turns(context, probed, end_to_end));
    if (end_to_end) note(*end_to_end);
    if (logic) context.turns->release();
  }
  if (logic)
    note(*checks.insert(checks.begin(), if_it_can(context, kLogicCheck, [&] { return check_logic(context); })));
  context.logic.done();

  // In the working format, the drift rules tell a small factor from rounding where the probed rules cannot. With
  // float64 and an audit at hand, nothing needs them.
  const Trace* stored = context.candidate->trace_of({});
  if (!context.turns && stored != nullptr &&
      !((logic || !context.setup.has_float64) && probed && !stored->header().audit.empty()))
    add(under_drift(context, {.check = kTracesCheck}));
  if (context.reruns && !context.diverged && leaves_nothing_to_find(checks.back())) return;

  if (probed) {
    add(if_it_can(context, kEndToEndCheck, [&] {
      return end_to_end ? *end_to_end : under_probes(context, {.check = kEndToEndCheck})->finish();
    }));
  }
  const Formats& formats = context.setup.formats;
  if (probed && formats.arithmetic > formats.storage && can_probe(context, {.variation = {.lowered = true}})) {
    add(under_probes(context, {.check = kBackwardCheck, .lowered = true})->finish());
    settle_open_gradients(checks[checks.size() - 2], checks.back(), context);
  }
  if (std::optional<Judgement> audit = context.candidate->audit(context.steps)) add(*std::move(audit));
  if (has(context, context.candidate, {.repeat = 1}) && has(context, context.candidate, {.repeat = 2}))
    add(check_repeatability(context));
  if (const std::optional<LayerRuns> runs = runs_with_cuts(context)) {
    // Float64 shows where the code rounds to a format that it has not declared.
    const Precision format = std::max(formats.arithmetic, logic ? checks.front().precision : Precision::Float64);
    add(if_it_can(context, kLayersCheck, [&] { return check_layers(context, *runs, format); }));
    consult_eager_twin(context, *runs, format, checks.back());
    note(checks.back());
  }
}

}  // namespace

CaseResult run_checks(CheckContext context) {
  std::int64_t steps = context.steps;
  std::vector<Judgement> checks;
  try {
    run_each(context, checks);
    if (context.turns) context.turns->release();
    if (!context.diverged) steps = context.steps;
  } catch (const std::exception& error) {
    if (!context.diverged) throw;
    const std::string_view message = error.what();
    context.notes.push_back(
        fmt::format("A later check failed: {}", message.substr(0, message.find("\nException raised from"))));
  }
  CaseResult result = joint_verdict(std::move(checks), context, steps);
  result.notes = std::move(context.notes);
  result.overhead_seconds = context.overhead_seconds;
  return result;
}

}  // namespace lockstep
