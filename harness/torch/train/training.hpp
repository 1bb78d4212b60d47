#pragma once

#include <cstdint>
#include <functional>
#include <lockstep/noise.hpp>
#include <optional>
#include <string>

#include "harness/core/judge/verdict.hpp"
#include "harness/core/trace/placement.hpp"
#include "harness/torch/train/config.hpp"

namespace lockstep {

/// What only the ranks of a distributed training can know.
struct Transport {
  std::string backend;
  bool own_devices = false;
  Named<std::string> placements;  ///< of the first step's tensors that are not replicated
};

/// A training run in LibTorch's terms. All tensors are unstacked and under trace keys. They may be the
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
  /// For a rank: how the ranks along an axis hold this tensor of its records.
  [[nodiscard]] virtual Placement placement_of(Axis /*axis*/, const std::string& /*key*/,
                                               const at::Tensor& /*own*/) const {
    return {};
  }
  /// Nothing, if it trains in this process.
  [[nodiscard]] virtual std::optional<Transport> transport() const { return std::nullopt; }
  /// What the audit has found so far, if the training has one.
  [[nodiscard]] virtual Judgement audited() { return {}; }
};

/// A Variation, as the reference is given it.
struct Perturbation {
  std::function<at::Tensor(const at::Tensor&)> inputs;  ///< a change to each input that it draws
  bool lowered = false;                                 ///< its passes are in the training's arithmetic
  double loss_scale = 1;                                ///< undone before clipping
  bool passes_only =
      false;           ///< it takes no optimizer state and makes no update, and records only its buffers of the state
  bool probe = false;  ///< the step will be taken again
  std::optional<double> cuts;  ///< it goes on from the leader's tensors at each cut, with this reach
};

/// A trainer that can take another's values, though never its settings.
class ReferenceTraining : public Training {
 public:
  /// Takes a state as its own before `step`. The perturbation holds until the next load.
  virtual void load(const Tensors& state, std::int64_t step, Perturbation perturbation) = 0;
  /// As `step`, with its own gradients in the record. Its optimizer, though, gets those in the leader's record,
  /// and skips a step that the training allows it to if they are not finite.
  virtual Tensors follow(const Tensors& leader) = 0;
};

}  // namespace lockstep
