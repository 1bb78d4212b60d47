// The verbs that read what earlier runs stored, and give no verdict. Each returns the exit status.
#pragma once

#include "harness/core/cli/console.hpp"

namespace lockstep {

int show_history(const Command& command, Console& console);
int make_report(const Command& command, Console& console);

/// Without arguments, `report` takes what results/ holds.
void choose_report_defaults(Command& command);

}  // namespace lockstep
