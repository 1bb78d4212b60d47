// Runs of a user's training, which may start processes of their own and need not be waited for.
#pragma once

#include <csignal>
#include <filesystem>
#include <functional>
#include <vector>

#include "harness/core/system/process.hpp"

namespace lockstep {

/// Unwinds the stack after a signal. It is no std::exception, so that no check takes it for a failed run.
struct Interrupted {
  int signal;
};

/// While it lives, the signals that would end this process are held until `throw_if_interrupted`.
class HeldSignals {
 public:
  HeldSignals();
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals();

 private:
  std::vector<std::pair<int, struct sigaction>> usual_;
};

bool is_interrupted();
void throw_if_interrupted();

struct Job {
  std::string command;  ///< for sh
  Named<std::string> variables;
  std::filesystem::path log;
  std::filesystem::path done;                               ///< once this file is there, the job has succeeded
  std::function<bool()> is_overdue = [] { return false; };  ///< asked often; if so, the job is ended and has failed
};

/// Runs a job without input until it ends or is done, and then kills every process that descends from it.
/// The result has only the end of the output.
Finished run_job(const Job& job);

/// Kills each process that was started with this entry in its environment. Returns whether there was one.
bool kill_marked(const std::string& mark);

}  // namespace lockstep
