#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {

/// What `check` found for one case, in the terms of the result JSON.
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

/// Returns at once, unless lockstep started this process as a rank. Then it never returns.
void serve_if_rank();

}  // namespace lockstep
