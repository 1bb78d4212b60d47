// The files that a command writes. An earlier run's must never be taken for this one's.
#pragma once

#include "harness/core/cli/command.hpp"

namespace lockstep {

/// Removes what the command will write. Throws UsageError, before any work is lost on it, if such a file cannot be
/// written, is named twice, or is one that the command reads.
void claim_outputs(const Command& command);

/// Before the command line is read, which a typo may prevent: removes the results of an earlier run that its flags
/// name.
void discard_earlier_results(const std::vector<std::string>& arguments);

/// Whole or not at all, unless it is a pipe or a device. Throws std::runtime_error.
void write_output(const std::string& file, const std::string& text);

}  // namespace lockstep
