#pragma once

#include <ATen/Parallel.h>

namespace lockstep {

/// While it lives, this thread's operators use so many threads.
class ThreadCount {
 public:
  explicit ThreadCount(int threads) { at::set_num_threads(threads); }
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;
  ~ThreadCount() { at::set_num_threads(before_); }

 private:
  int before_ = at::get_num_threads();
};

}  // namespace lockstep
