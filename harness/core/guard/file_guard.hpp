#pragma once

#include <atomic>
#include <future>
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

  /// One run, in a thread of its own. Several may be alive, of which one has the turn: the files are as that has left
  /// them, and any change counts as its own.
  class Run {
   public:
    /// It has the turn. Training counts as begun once the path `begun` exists. With `starts_processes`, the run does
    /// nothing in this process but that.
    Run(FileGuard& guard, const std::function<Finished(Job)>& launch, Job job, std::filesystem::path begun,
        bool starts_processes);
    Run(const Run&) = delete;
    Run& operator=(const Run&) = delete;
    ~Run();

    /// Throws Crowded if the files of two runs cannot be kept apart.
    void take_turn();
    [[nodiscard]] bool has_ended() const;
    void stop() { stopped_ = true; }
    /// Waits for its end, and undoes its changes. Throws Exhausted if a file could not be kept or put back.
    Finished finish();

   private:
    friend FileGuard;

    bool try_to_take_turn();
    void restore();

    FileGuard* guard_;
    std::filesystem::path begun_;
    Journal journal_;
    std::atomic<bool> stopped_ = false;
    std::future<Finished> finished_;
  };

 private:
  bool permits(const Intent& intent);
  void serve_socket();
  Finished run_held(const std::function<Finished(Job)>& launch, Job job);
  void start_watchdog();

  std::filesystem::path scratch_;
  std::filesystem::path copies_;  ///< outside the scratch folder, since they must outlast a failure to put them back
  PathLocks locks_;
  std::mutex mutex_;
  Run* in_turn_ = nullptr;
  int runs_ = 0;
  int alive_ = 0;
  std::string failure_;
  int socket_ = -1;
  int lifeline_ = -1;
  pid_t watchdog_ = -1;
  std::jthread server_;
};

}  // namespace lockstep
