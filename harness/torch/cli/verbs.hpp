#pragma once

#include "harness/torch/cli/command.hpp"

namespace lockstep {

/// Does what the command says, and returns the exit status. Bad input throws.
int run_verb(Command command);

}  // namespace lockstep
