#pragma once

#include "harness/core/diff/diff.hpp"

namespace lockstep {

/// Holds a training to itself, with PyTorch's own speed-ups switched off. If the two diverge, it looks for one without
/// which they agree. python/lockstep/_vary/switches.py is the other end.
CaseResult diff_with_itself(const Side& candidate, DiffOptions options);

}  // namespace lockstep
