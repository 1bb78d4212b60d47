#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "harness/core/engine/run_spec.hpp"

namespace lockstep {

/// What `diff` asks of one run of a training. harness/core/diff/runner.cpp is the other end.
struct Request {
  Run run;
  std::filesystem::path trace;
  std::filesystem::path follow;
  std::filesystem::path timing;  ///< the file for the times, in place of a trace
  std::filesystem::path done;    ///< the file that has lockstep end the command; empty for a function
  std::filesystem::path beat;    ///< the file that grows with each update, if lockstep has a timeout
  std::int64_t steps = kDefaultSteps;

  /// The one that this process was started with, or that a function is called under. Only the first to ask gets it.
  static std::optional<Request> take();

  /// The run must not go on to evaluate its weights, or to save them over the user's.
  [[noreturn]] void leave() const;
};

/// Calls a training under a request in JSON, until it returns or leaves. The generators are put back afterwards.
void call_under(const std::string& request, const std::function<void()>& training);

}  // namespace lockstep
