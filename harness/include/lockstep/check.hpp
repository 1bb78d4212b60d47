#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace lockstep {

/// What `check` or `diff` found for one case, in the terms of the result JSON.
struct Outcome {
  bool passed = false;  ///< identical or equivalent, or else a known failure; a skip is no pass
  std::string verdict;
  double resolution = 0;  ///< with a pass
  std::string cause;      ///< with a divergence, as are the next two
  std::int64_t step = -1;
  std::string tensor;
  std::string message;            ///< as the command line prints it
  double working_resolution = 0;  ///< with a pass: in the format that ships
  std::string layer;              ///< with a divergence, where it is known
};

/// Judges one case, with the flags that the verb takes. Bad input gives the verdict "error".
/// A distributed case starts this program again for each rank, so `main` must call `serve_if_rank` first.
Outcome check(const std::string& name, const std::vector<std::string>& flags = {});

/// Holds one training to another, with the flags that the verb takes. Each is a shell command.
Outcome diff(const std::string& reference, const std::string& candidate, const std::vector<std::string>& flags = {});
/// Each is a function that builds its model and trains it with a Recorder. It is called several times, and is left by
/// an exception that is no std::exception.
Outcome diff(const std::function<void()>& reference, const std::function<void()>& candidate,
             const std::vector<std::string>& flags = {});

/// Returns at once, unless lockstep started this process as a rank. Then it never returns.
void serve_if_rank();

}  // namespace lockstep
