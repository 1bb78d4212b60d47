#pragma once

#include <cstdint>
#include <functional>
#include <lockstep/noise.hpp>
#include <optional>
#include <string>

namespace lockstep {

/// What only the ranks of a distributed training can know.
struct Placement {
  std::string backend;
  bool own_devices = false;
  std::optional<std::int64_t> peak_bytes;  ///< on any one GPU, once it has been timed
};

/// A training run, as the checks see it. All tensors are unstacked, unsharded and under trace keys. They may be the
/// trainer's own, and hold only until its next call.
class Trainer {
 public:
  Trainer() = default;
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  virtual ~Trainer() = default;

  /// Does what the mode does between two steps, and returns the state with which it enters the next.
  virtual Tensors enter() = 0;
  /// Takes the step that it has entered. Returns all that the step made, and the state after it.
  virtual Tensors step() = 0;
  /// An evaluation pass, and the weights that a user would save.
  virtual Tensors evaluate() = 0;
  /// Enters and takes steps without recording, and returns the seconds until the device had finished them.
  virtual double train(std::int64_t steps) = 0;
  /// Nothing, if it trains in this process.
  [[nodiscard]] virtual std::optional<Placement> placement() const { return std::nullopt; }
};

/// A change to each input that a follower draws.
using Disturbance = std::function<at::Tensor(const at::Tensor&)>;

/// A trainer that can take another's values, though never its settings.
class Follower : public Trainer {
 public:
  /// Takes a state as its own before `step`. Until the next load, `disturb` applies to its inputs.
  virtual void load(const Tensors& state, std::int64_t step, Disturbance disturb) = 0;
  /// As `step`, with its own gradients in the record. Its optimizer, though, gets those in the leader's record.
  virtual Tensors follow(const Tensors& leader) = 0;
};

}  // namespace lockstep
