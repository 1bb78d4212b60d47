#pragma once

// The leader's side of a distributed case. rank_server.hpp has the other.

#include <memory>

#include "harness/torch/distributed/worker_pool.hpp"
#include "harness/torch/run/peak_memory.hpp"

namespace lockstep {

/// While it lives, distributed cases have ranks. They are started at first need, and serve case after case.
class Ranks {
 public:
  /// In a given job they meet at once, so that the others learn of the leader's end whatever it goes on to do.
  explicit Ranks(const Options& options);
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks();

  /// A trainer whose steps the ranks take. Its records hold the whole batch, rank 0's gradients and state, and under
  /// replica/ keys whatever state another rank has otherwise.
  static std::unique_ptr<Training> trainer(const Case& chosen, const TrainingConfig& variant);
  /// What `memory_of` gives on the rank that needs the most.
  static Memory memory(const Case& chosen, const TrainingConfig& timed);

 private:
  static std::shared_ptr<WorkerPool> pool_for(const TrainingConfig& config);

  std::optional<World> given_ = World::from_environment();
  std::chrono::seconds timeout_;
  std::shared_ptr<WorkerPool> pool_;
};

}  // namespace lockstep
