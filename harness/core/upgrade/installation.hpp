#pragma once

#include <functional>

#include "harness/core/report/result.hpp"
#include "harness/core/trace/trace.hpp"

namespace lockstep {

/// One side of an upgrade: as the user named it, and the program or the interpreter that stands for it.
struct Installation {
  std::string name;
  std::string path;

  /// These install and build what is missing. They throw UsageError, naming `flag`.
  static Installation program(const std::string& flag, const std::string& name);
  static Installation interpreter(const std::string& flag, const std::string& name);

  /// With the version that a trace of its own gives.
  [[nodiscard]] Upgrade::Side side(const Trace& trace) const;
};

std::string upgrade_command(const Installation& from, const Installation& to, const std::vector<std::string>& rest);

/// Times `work`, and turns a failure of either side into the verdict `error`.
CaseResult result_of_upgrade(const std::function<void(CaseResult&)>& work);

}  // namespace lockstep
