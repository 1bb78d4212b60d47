#pragma once

#include <c10/core/thread_pool.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace lockstep {

/// One lasting thread for each replica. They share the caller's cores between them.
class ReplicaThreads {
 public:
  explicit ReplicaThreads(std::int64_t count);

  /// Runs `work(replica)` on all at once, with the caller's autograd, autocast and dispatch settings. When all have
  /// finished, it throws what the first of them threw.
  void run(const std::function<void(std::int64_t)>& work) const;

 private:
  std::vector<std::unique_ptr<c10::ThreadPool>> threads_;
};

}  // namespace lockstep
