#pragma once

#include "harness/torch/run/case.hpp"
#include "harness/torch/run/trial.hpp"

namespace lockstep {

/// One side of an upgrade: as the user named it, and the program or the interpreter that stands for it.
struct Installation {
  std::string name;
  std::string path;

  /// These install and build what is missing. They throw UsageError, naming `flag`.
  static Installation program(const std::string& flag, const std::string& name);
  static Installation interpreter(const std::string& flag, const std::string& name);
};

/// Holds the new side's run of the case to the old side's, in lockstep: in float64, and in the working precision.
CaseResult check_upgrade(const Case& chosen, const Installation& from, const Installation& to,
                         const Progress& progress);

/// The same for a Python script that calls lockstep.record once. `script` is its file and its arguments.
CaseResult check_upgrade(const std::vector<std::string>& script, const Installation& from, const Installation& to,
                         const Progress& progress);

}  // namespace lockstep
