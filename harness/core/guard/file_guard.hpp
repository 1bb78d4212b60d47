#pragma once

#include <mutex>
#include <thread>

#include "harness/core/guard/system_calls.hpp"
#include "harness/core/system/job.hpp"

namespace lockstep {

/// Lets the runs of a training change files as they like, and undoes that after each. It hears of a change from the
/// kernel where it can, and from the Python recorder through a socket; python/lockstep/_link/file_guard.py is the other
/// end. If this process is killed, one that it leaves behind ends the training and undoes its changes.
class FileGuard {
 public:
  /// `scratch` is lockstep's own folder, which is not guarded.
  explicit FileGuard(const std::filesystem::path& scratch);
  FileGuard(const FileGuard&) = delete;
  FileGuard& operator=(const FileGuard&) = delete;
  ~FileGuard();

  /// Carries out one run. Training counts as begun once the path `begun` exists. With `starts_processes`, the run does
  /// nothing in this process but that, and gets a thread of its own. Throws Exhausted if a file could not be kept.
  Finished run(const std::function<Finished(Job)>& launch, Job job, const std::filesystem::path& begun,
               bool starts_processes);

 private:
  bool permits(const Intent& intent);
  void serve_socket();
  Finished run_held(const std::function<Finished(Job)>& launch, Job job);
  void start_watchdog();

  std::filesystem::path scratch_;
  std::filesystem::path copies_;  ///< outside the scratch folder, since they must outlast a failure to put them back
  Journal journal_;
  std::mutex mutex_;
  std::filesystem::path begun_;  ///< empty between the runs
  std::string failure_;
  int socket_ = -1;
  int lifeline_ = -1;
  pid_t watchdog_ = -1;
  std::jthread server_;
};

}  // namespace lockstep
