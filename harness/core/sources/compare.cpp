#include "harness/core/sources/compare.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>

#include "harness/core/engine/checks.hpp"
#include "harness/core/rules/alignment.hpp"
#include "harness/core/rules/trace_pair.hpp"
#include "harness/core/sources/pairing.hpp"
#include "harness/core/system/process.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {
namespace {

Setup setup_of(const TracePair& pair) {
  Setup setup = pair.candidate.setup;
  const Setup& plain = pair.reference.setup;
  setup.own_loop = setup.own_loop || plain.own_loop;
  setup.formats.storage = std::max(setup.formats.storage, plain.formats.storage);
  setup.formats.arithmetic = std::max(setup.formats.arithmetic, plain.formats.arithmetic);
  // A single run is compared as far as it goes. All the runs together stand for a check of the mode.
  if (pair.candidate.audit.empty()) setup.least_steps = 1;
  return setup;
}

void add_notes(const TracePair& pair, CaseResult& result) {
  if (pair.declares(declared::kAdoptedBatchNorm) && pair.strict && passes(result.verdict)) {
    withdraw(result, Verdict::Inconclusive,
             "The plain run normalised each of the fast run's replicas or micro-batches alone, which --strict does not "
             "allow. Record it with "
             "strict=True, or --strict.");
  } else if (pair.declares(declared::kAdoptedBatchNorm)) {
    if (result.verdict == Verdict::Identical) result.verdict = Verdict::Equivalent;
    result.notes.emplace_back(
        "Declared difference: batch norm sees each replica's or micro-batch's samples alone, and the plain run did "
        "the same.");
  }
}

/// Lists the tensors that the two traces do not share. `first` is the first step of each.
void add_unshared(const TracePair& pair, const Sides& first, bool is_whole, CaseResult& result) {
  std::set<std::string> listed;
  const auto add = [&](std::string_view what, const char* why, Omission kind = Omission::Tensors) {
    if (listed.emplace(what).second) result.unjudged.push_back({kind, std::string(what), why});
  };
  constexpr const char* kOneSided = "not in both traces alike, and so not compared";
  if (pair.declares(declared::kAdoptedInputs))
    add("the inputs and the initial state", "the follower took the leader's");
  if (is_whole && pair.reference.steps != pair.candidate.steps)
    add(fmt::format("the steps from {} on", pair.reference.start + pair.steps()), "only one trace has them");
  const auto sides_with = [&](Kind kind) {
    return (pair.reference.records.contains(kind) ? 1 : 0) + (pair.candidate.records.contains(kind) ? 1 : 0);
  };
  // After a single step, only a trace that was asked for no more has an evaluation.
  const bool both_evaluate = pair.steps() > 1 || (pair.reference.asked == 1 && pair.candidate.asked == 1);
  for (const Kind kind : {Kind::Evaluation, Kind::Export}) {
    if (sides_with(kind) == 1 || (sides_with(kind) == 2 && !both_evaluate)) add(name_of(kind), kOneSided);
  }
  for (const Kind kind : Header().records) {
    if (kind != Kind::Ema && sides_with(kind) < 2)
      add(name_of(kind), sides_with(kind) == 1 ? kOneSided : "recorded by neither side");
  }
  const bool averages = has_moving_average(pair.reference) || has_moving_average(pair.candidate);
  if (sides_with(Kind::Ema) == 1 && averages)
    add("ema", has_moving_average(pair.reference) ? "only the reference has one" : "only the candidate has one",
        Omission::Average);
  if (sides_with(Kind::Ema) > 0 && !averages)
    add("ema", "there is a copy of the weights, but it did not move like an average in these steps");
  if (const std::string* holder = pair.candidate.env.find("average");
      holder != nullptr && sides_with(Kind::Ema) == 2 && averages)
    result.judged.average = *holder;

  for (const Header* header : {&pair.reference, &pair.candidate}) {
    for (const std::string& key : header->omitted) add(key, kOneSided);
    if (!header->only.empty())
      add(fmt::format("whatever does not match {}", fmt::join(header->only, " or ")), kOneSided);
  }
  const Sides shared = shared_by(first, pair.reference, pair.candidate);
  for (const auto& [stored, kept] :
       {std::pair{&first.reference, &shared.reference}, {&first.candidate, &shared.candidate}}) {
    for (const auto& [key, array] : *stored) {
      const Kind kind = kind_of(key);
      if (kept->find(key) == nullptr && kind != Kind::Draw && (kind < Kind::Ema || averages_a_buffer(key, *stored)) &&
          pair.reference.looks_for(key) && pair.candidate.looks_for(key))
        add(key, kOneSided);
    }
  }
}

void describe_training(const TracePair& pair, CaseResult& result) {
  result.judged.parameters = std::ssize(pair.candidate.order);
  if (const std::string* place = pair.candidate.env.find("training")) result.judged.training = *place;
}

/// A divergence in the steps that are there stands.
void mark_unfinished(const Trace& trace, CaseResult& result) {
  const Header& header = trace.header();
  if (header.closed && header.steps < header.asked) {
    const bool evaluates = header.records.contains(Kind::Evaluation) || header.records.contains(Kind::Export);
    result.notes.push_back(fmt::format(
        "The loop of {} ended after {} of the {} steps to record{}.", trace.folder().filename().string(), header.steps,
        header.asked, evaluates && header.steps != 2 ? ", so nothing was evaluated or exported after its last" : ""));
  }
  if (header.closed) return;
  const std::string what = fmt::format(
      "{} is unfinished: its recording stopped after {} of {}, and was not closed. Find out why it crashed or was "
      "killed, and record it again.",
      trace.folder().string(), header.steps, so_many(header.asked, "step"));
  if (result.finding) {
    result.notes.push_back(what);
  } else {
    withdraw(result, Verdict::Inconclusive, what);
  }
}

/// A leader with an audit was recorded for the whole method, so a run that is gone must not just drop its check.
bool should_hold(const TracePair& pair, const Run& run) {
  return !pair.candidate.audit.empty() && !pair.reference.setup.own_loop &&
         !pair.reference.declares.contains(declared::kAdoptedInputs) &&
         (!run.cuts || pair.candidate.declares.contains(declared::kHasCuts));
}

/// What the rules are chosen by. A run that is still alive has told only of its steps so far.
auto nature_of(const Header& header) {
  const std::array facts{declared::kSmooth, declared::kFewSamples, declared::kLocalBatchNorm, declared::kOwnNoise};
  std::vector<bool> declares;
  for (const char* fact : facts) declares.push_back(header.declares.contains(fact));
  return std::pair{header.precision, declares};
}

std::int64_t steps_meant(const Header& header, bool alive) {
  return alive && !header.closed ? header.asked : header.steps;
}

std::optional<Turns> turns_of(const CompareOptions& options, const Trace& reference, const Trace& candidate) {
  if (!options.turns) return std::nullopt;
  const auto reach = [&](std::int64_t index) {
    return candidate.has_step(index) && reference.has_step(index) && options.turns->reach(index);
  };
  return Turns{.reach = reach, .release = options.turns->release};
}

}  // namespace

CaseResult compare_traces(StoredSource& reference, StoredSource& candidate, const CompareOptions& options) {
  const auto began = std::chrono::steady_clock::now();
  const bool in_lockstep = pair_traces(reference.trace(), candidate.trace());
  const TracePair pair{
      .reference = reference.trace().header(), .candidate = candidate.trace().header(), .strict = options.strict};
  std::filesystem::path missing;
  const auto lacks = [&](Source& side, const Run& run) {
    if (missing.empty() && in_lockstep && should_hold(pair, run)) missing = side.trace_of({})->folder() / run.folder();
  };
  const bool alive = options.turns.has_value();
  const std::int64_t steps = std::min(steps_meant(pair.reference, alive), steps_meant(pair.candidate, alive));
  const std::pair natures{nature_of(pair.reference), nature_of(pair.candidate)};
  CaseResult result = run_checks({.reference = &reference,
                                  .candidate = &candidate,
                                  .setup = options.setup.value_or(setup_of(pair)),
                                  .steps = std::min(steps, options.most_steps),
                                  .start = pair.reference.start,
                                  .in_lockstep = in_lockstep,
                                  .reruns = pair.candidate.declares.contains(declared::kRerun),
                                  .has_trained = options.has_trained,
                                  .strict = options.strict,
                                  .tolerances = options.tolerances,
                                  .progress = options.progress,
                                  .lacks = lacks,
                                  .logic = options.logic,
                                  .turns = turns_of(options, reference.trace(), candidate.trace()),
                                  .notes = pair.candidate.notes});
  const Sides first{.reference = reference.trace().read(0).taken, .candidate = candidate.trace().read(0).taken};
  if (natures != std::pair{nature_of(pair.reference), nature_of(pair.candidate)})
    throw Crowded{};  // NOLINT(bugprone-std-exception-baseclass): see Crowded
  // The runs are left where they parted.
  const bool is_whole = !alive || !result.finding;
  add_notes(pair, result);
  add_unshared(pair, first, is_whole, result);
  for (const Header* header : {&pair.candidate, &pair.reference}) {
    for (const Unjudged& entry : header->unjudged) {
      if (std::ranges::count(result.unjudged, entry) == 0) result.unjudged.push_back(entry);
    }
  }
  if (pair.candidate.declares.contains(declared::kRerun)) describe_training(pair, result);
  if (!missing.empty() && passes(result.verdict)) {
    withdraw(result, Verdict::Inconclusive,
             fmt::format("{} is missing, so a check was not made. Copy the whole trace, or record it again.",
                         missing.string()));
  }
  for (StoredSource* side : {&reference, &candidate}) {
    if (is_whole) mark_unfinished(side->trace(), result);
  }
  result.seconds = result.overhead_seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  return result;
}

CaseResult compare_traces(const std::filesystem::path& reference, const std::filesystem::path& candidate,
                          const CompareOptions& options) {
  StoredSource plain(reference);
  StoredSource fast(candidate);
  return compare_traces(plain, fast, options);
}

}  // namespace lockstep
