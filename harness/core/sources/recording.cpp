#include "harness/core/sources/recording.hpp"

#include <fmt/format.h>

#include "harness/core/engine/snapshot.hpp"
#include "harness/core/judge/margins.hpp"

namespace lockstep {
namespace {

void add_file(const Trainer& trainer, const Recording& recording, TraceStep step, TraceWriter& trace) {
  Header& header = trace.header;
  const Narrowed narrowed = trainer.narrowed();
  header.precision = std::max(header.precision.value_or(narrowed.to), narrowed.to);
  header.narrowed_by = narrowed.by;
  // Of a probe, the rules need only what it measures.
  const auto kept = [&](const std::string& key) {
    const Kind kind = kind_of(key);
    return recording.run.variation.probe > 0 ? tolerance::is_measured(kind)
                                             : kind == Kind::Replica || header.records.contains(kind);
  };
  step.taken = only(step.taken, kept);
  step.evaluation = only(step.evaluation, kept);
  trace.add(step, recording.leader != nullptr ? recording.leader->verify(header.steps).own : "");
}

void begin(Trainer& trainer, const Recording& recording, TraceWriter& trace) {
  const Record initial = trainer.enter();
  trace.header.asked = recording.steps;
  trace.header.follows = recording.leader != nullptr;
  for (const auto& parameter : initial.under("param/")) trace.header.order.push_back(parameter.first);
  add_file(trainer, recording, {.taken = initial}, trace);
}

bool evaluates(const Recording& recording, std::int64_t index) {
  return recording.run.repeat == 0 && !recording.run.cuts && !recording.run.variation.lowered &&
         evaluates_after(index, recording.steps);
}

void announce(const Recording& recording, std::int64_t index) {
  const std::string folder = recording.run.folder();
  recording.progress(
      fmt::format("recording {}{}step {} of {}", folder, folder.empty() ? "" : ", ", index + 1, recording.steps));
}

}  // namespace

void record_run(Trainer& trainer, const Recording& recording, TraceWriter& trace) {
  begin(trainer, recording, trace);
  Snapshot entering;
  Snapshot taken;
  for (std::int64_t index = 0; index < recording.steps; ++index) {
    announce(recording, index);
    if (index > 0) {
      const Record state = trainer.enter();
      if (recording.leader == nullptr) entering.take(state, trainer);
    }
    TraceStep step{.entering = entering.record(), .taken = trainer.step()};
    if (evaluates(recording, index)) {
      taken.take(step.taken, trainer);
      step.taken = taken.record();
      step.evaluation = trainer.evaluate();
    }
    add_file(trainer, recording, std::move(step), trace);
  }
}

void record_following(Follower& follower, const Recording& recording, TraceWriter& trace) {
  begin(follower, recording, trace);
  const Variation& variation = recording.run.variation;
  Record state = only(recording.leader->read(-1).taken, holds_state);
  Snapshot taken;
  for (std::int64_t index = 0; index < recording.steps; ++index) {
    announce(recording, index);
    const Record led = recording.leader->read(index).taken;
    follower.load(state, index, variation);
    taken.take(follower.follow(led), follower);
    state = only(led, holds_state);
    TraceStep step{.taken = taken.record()};
    if (evaluates(recording, index)) {
      follower.load(state, index + 1, variation);
      step.evaluation = follower.evaluate();
    }
    add_file(follower, recording, std::move(step), trace);
  }
}

}  // namespace lockstep
