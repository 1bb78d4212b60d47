#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "harness/torch/distributed/rank_process.hpp"
#include "harness/torch/distributed/world.hpp"

namespace lockstep {

/// The ranks of a job, as the leader sees them. The leader takes part in no collective and talks to rank 0 alone, so
/// no rank can keep it from noticing a death or a hang.
class WorkerPool {
 public:
  /// Starts all ranks on loopback or, in a job that was given, only rank 0. The others are there already.
  WorkerPool(int size, const std::optional<World>& given, std::chrono::seconds timeout);
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  ~WorkerPool();

  /// Has every rank do a request, and returns their joint answer. If one dies or the answer is late, it ends them all
  /// and throws std::runtime_error with the rank's last words.
  Message ask(const Message& request);

  [[nodiscard]] int size() const { return size_; }
  /// How many share this machine.
  [[nodiscard]] int local_size() const { return local_size_; }
  [[nodiscard]] bool failed() const { return !failure_.empty(); }

 private:
  void look_after_ranks();
  [[nodiscard]] std::string death_report();
  [[nodiscard]] std::string hang_report() const;
  [[noreturn]] void give_up(const std::string& report);

  int size_;
  int local_size_;
  std::chrono::seconds timeout_;
  std::chrono::steady_clock::time_point deadline_;
  std::vector<std::unique_ptr<RankProcess>> ranks_;
  std::optional<Channel> channel_;
  std::string failure_;
};

}  // namespace lockstep
