#pragma once

#include "harness/core/cli/console.hpp"

namespace lockstep {

/// The verb `bisect`. Returns its exit status.
int run_bisect(const Command& command, Console& console);

}  // namespace lockstep
