// The verbs that train nothing, and read what earlier runs stored. Each returns the exit status.
#pragma once

#include "harness/torch/cli/command.hpp"

namespace lockstep {

int show_history(const Command& command);
int make_report(Command command);

}  // namespace lockstep
