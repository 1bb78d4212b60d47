#pragma once

#include "harness/core/engine/context.hpp"
#include "harness/core/report/result.hpp"

namespace lockstep {

/// Runs every check that the two sides have the runs for, and gives their joint verdict. What a side throws is passed
/// on, unless a divergence was found before it: that stands, with a note.
CaseResult run_checks(CheckContext context);

}  // namespace lockstep
