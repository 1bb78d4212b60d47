#pragma once

#include "harness/core/engine/source.hpp"
#include "harness/core/upgrade/installation.hpp"
#include "harness/torch/run/case.hpp"

namespace lockstep {

/// Holds the new side's run of the case to the old side's, in lockstep: in float64, and in the working precision.
CaseResult check_upgrade(const Case& chosen, const Installation& from, const Installation& to,
                         const Progress& progress);

}  // namespace lockstep
