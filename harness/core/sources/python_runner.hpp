#pragma once

#include <string>
#include <vector>

#include "harness/core/sources/stored.hpp"

namespace lockstep {

/// A Python training that enters `lockstep.record` once.
struct PythonTraining {
  std::vector<std::string> command;
  std::string label;  ///< for messages
};

/// Reruns the training for each run that a check asks for. The recorder learns from the environment where the trace
/// goes, whom it follows, and how the run departs from the script. With a leader, each run follows the leader's own.
Producer python_runner(PythonTraining training, StoredSource* leader, Progress progress);

}  // namespace lockstep
