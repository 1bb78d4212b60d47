// Where records come from. The checks cannot tell a live loop from ranks, a stored trace or another program.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "harness/core/engine/run_spec.hpp"
#include "harness/core/judge/verdict.hpp"
#include "harness/core/trace/trace.hpp"

namespace lockstep {

using Progress = std::function<void(const std::string& doing)>;

/// The coarsest format that a run has been seen to compute in and, if it should be float64, the operators to blame.
struct Narrowed {
  Precision to = Precision::Float64;
  std::set<std::string> by;
};

/// One run of a training. Its tensors are unstacked, unsharded and under trace keys.
class Trainer {
 public:
  Trainer() = default;
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  virtual ~Trainer() = default;

  /// Does what the training does between two steps, and returns the state with which it enters the next.
  virtual Record enter() = 0;
  /// Takes the step that it has entered. Returns all that the step made, and the state after it.
  virtual Record step() = 0;
  /// An evaluation pass, and the weights that a user would save. Empty if it has none at this step.
  virtual Record evaluate() = 0;

  [[nodiscard]] virtual Narrowed narrowed() const = 0;
  /// If not, a record is the trainer's own memory, and holds only until its next call.
  [[nodiscard]] virtual bool records_last() const = 0;
};

/// A trainer that can take another's values, though never its settings.
class Follower : public Trainer {
 public:
  /// Takes a state as its own before `step`. The variation holds until the next load.
  virtual void load(const Record& state, std::int64_t step, const Variation& variation) = 0;
  /// As `step`, with its own gradients in the record. Its optimizer, though, gets those of the leader's.
  virtual Record follow(const Record& leader) = 0;
};

/// One side of a comparison.
class Source {
 public:
  Source() = default;
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  [[nodiscard]] virtual bool offers(const Run& run) const = 0;
  /// As the candidate.
  virtual std::unique_ptr<Trainer> lead(const Run& run) = 0;
  /// As the reference.
  virtual std::unique_ptr<Follower> follow(const Run& run) = 0;

  /// Null unless the run is stored, as the drift rules need it to be.
  virtual const Trace* trace_of(const Run& /*run*/) { return nullptr; }
  /// Comes before each walk through the steps of a leader and its followers. Runs that stay alive have only their
  /// latest step, so they may have to start again.
  virtual void rewind(const Run& /*leader*/) {}
  /// Holds its kernels to float64 for so many steps, if it can.
  virtual std::optional<Judgement> audit(std::int64_t /*steps*/) { return std::nullopt; }
  /// Why two runs of one seed need not have the same bits; empty if they must.
  [[nodiscard]] virtual std::string why_unrepeatable() const { return ""; }
};

/// An evaluation follows the last step and the second, so that the steps after that show what it left behind.
constexpr bool evaluates_after(std::int64_t index, std::int64_t steps) { return index == 1 || index + 1 == steps; }

}  // namespace lockstep
