#pragma once

#include "harness/core/cli/console.hpp"

namespace lockstep {

/// Runs a verb that needs LibTorch, and returns the exit status. Bad input throws.
int run_verb(const Command& command, Console& console);

}  // namespace lockstep
