#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>

#include "harness/core/system/job.hpp"

namespace lockstep {

/// Runs a training once. The job has all but its command.
using Launch = std::function<Finished(Job)>;

/// One side of a diff.
struct Side {
  std::string label;  ///< for messages
  Launch launch;
  bool is_command = true;                 ///< and no function, which runs in a process that was there before
  std::vector<std::string> switched_off;  ///< of PyTorch's own speed-ups
  // What its first run has shown.
  bool by_hand = false;      ///< it has no optimizer
  std::int64_t warm_up = 0;  ///< so many backward passes come before its training
};

/// A side turns out to train in a way that its runs must know of from their start. It is no std::exception, so that no
/// check takes it for a failure.
struct Habit {
  const Side* side;
  bool by_hand = false;
  std::int64_t warm_up = 0;
};

Launch in_shell(std::string command);

/// Has the Python at the other end of a socket call one of its functions. Each request and answer is a line of JSON.
Launch in_caller(int channel, std::string function);

/// One line each way, with the Python that has started this process.
nlohmann::json ask_caller(int channel, const nlohmann::json& request, const std::function<bool()>& is_overdue);

}  // namespace lockstep
