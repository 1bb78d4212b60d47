#pragma once

#include <optional>
#include <string>

#include "harness/core/judge/advice.hpp"
#include "harness/core/judge/comparison.hpp"
#include "harness/core/judge/verdict.hpp"

namespace lockstep {

/// Names the earliest phase of a step that diverges, and reads the cause from how it does. The step is left at zero.
std::optional<Finding> diagnose_step(const Comparisons& rows, Surroundings surroundings);

/// A finding whose cause follows from what was compared, if anything diverges. `claim` opens its evidence.
std::optional<Finding> diagnose_as(Cause cause, const std::string& phase, const std::string& claim,
                                   const Comparisons& rows);

}  // namespace lockstep
