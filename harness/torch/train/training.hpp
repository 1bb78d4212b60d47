#pragma once

#include <cstdint>
#include <functional>
#include <lockstep/noise.hpp>
#include <optional>
#include <string>

#include "harness/core/judge/verdict.hpp"

namespace lockstep {

/// What only the ranks of a distributed training can know.
struct Transport {
  std::string backend;
  bool own_devices = false;
};

/// A training run, as the checks see it. All tensors are unstacked, unsharded and under trace keys. They may be the
/// trainer's own, and hold only until its next call.
class Training {
 public:
  Training() = default;
  Training(const Training&) = delete;
  Training& operator=(const Training&) = delete;
  virtual ~Training() = default;

  /// Does what the mode does between two steps, and returns the state with which it enters the next.
  virtual Tensors enter() = 0;
  /// Takes the step that it has entered. Returns all that the step made, and the state after it.
  virtual Tensors step() = 0;
  /// An evaluation pass, and the weights that a user would save.
  virtual Tensors evaluate() = 0;
  /// Enters and takes steps without recording, and returns the seconds until the device had finished them.
  virtual double train(std::int64_t steps) = 0;
  /// Nothing, if it trains in this process.
  [[nodiscard]] virtual std::optional<Transport> placement() const { return std::nullopt; }
  /// What the audit has found so far, if the training has one.
  [[nodiscard]] virtual Judgement audited() { return {}; }
};

/// How a follower departs from its plain step.
struct Variation {
  std::function<at::Tensor(const at::Tensor&)> inputs;  ///< a change to each input that it draws
  bool lowered = false;                                 ///< its passes are in the training's arithmetic
  double loss_scale = 1;                                ///< undone before clipping
};

/// A trainer that can take another's values, though never its settings.
class ReferenceTraining : public Training {
 public:
  /// Takes a state as its own before `step`. The variation holds until the next load.
  virtual void load(const Tensors& state, std::int64_t step, Variation variation) = 0;
  /// As `step`, with its own gradients in the record. Its optimizer, though, gets those in the leader's record,
  /// and skips a step that the training allows it to if they are not finite.
  virtual Tensors follow(const Tensors& leader) = 0;
};

}  // namespace lockstep
