#include "modes/replica_threads.hpp"

#include <ATen/ThreadLocalState.h>

#include <algorithm>
#include <future>
#include <mutex>

#include "harness/torch/train/thread_count.hpp"

namespace lockstep {

ReplicaThreads::ReplicaThreads(std::int64_t count) {
  const int cores = at::get_num_threads();
  for (std::int64_t i = 0; i < count; ++i) threads_.push_back(std::make_unique<c10::ThreadPool>(1));

  // set_num_threads holds for its own thread, but also sets what new threads start with; the guard puts that back.
  const ThreadCount restore(cores);
  std::mutex one_at_a_time;
  run([&](std::int64_t) {
    const std::scoped_lock lock(one_at_a_time);
    at::internal::lazy_init_num_threads();
    at::set_num_threads(std::max(1, cores / static_cast<int>(count)));
  });
}

void ReplicaThreads::run(const std::function<void(std::int64_t)>& work) const {
  const at::ThreadLocalState settings;
  c10::WarningHandler* listener = c10::WarningUtils::get_warning_handler();
  std::vector<std::future<void>> results;
  for (std::size_t replica = 0; replica < threads_.size(); ++replica) {
    const auto task = std::make_shared<std::packaged_task<void()>>([&, replica] {
      const at::ThreadLocalStateGuard as_the_caller(settings);
      const c10::WarningUtils::WarningHandlerGuard listening(listener);
      work(static_cast<std::int64_t>(replica));
    });
    results.push_back(task->get_future());
    threads_[replica]->run([task] { (*task)(); });
  }
  for (const auto& result : results) result.wait();
  for (auto& result : results) result.get();
}

}  // namespace lockstep
