#pragma once

#include "harness/core/engine/account.hpp"
#include "harness/core/judge/judge.hpp"

namespace lockstep {

struct CallOptions {
  int channel = -1;  ///< a socket to the Python that has both sides
  std::string room;  ///< the folder of the socket through which it answers for their tensors
  bool timed = false;
  std::vector<UserTolerance> tolerances;
  Demands demands;
};

/// Holds one function or module to another, on each example and on the inputs that are derived from it.
CaseResult diff_calls(const CallOptions& options);

}  // namespace lockstep
