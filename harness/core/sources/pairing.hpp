#pragma once

#include "harness/core/trace/trace.hpp"

namespace lockstep {

/// Sees that two traces are whole and belong together, and lets a follower read from its leader. Returns whether the
/// reference is known to have followed the candidate. Throws std::runtime_error with the mix-up or the bad file.
bool pair_traces(Trace& reference, Trace& candidate);

}  // namespace lockstep
