// What must hold of a call whatever the rounding.
#pragma once

#include <optional>

#include "harness/core/calls/caller.hpp"

namespace lockstep {

/// A result that is missing or has another shape, a NaN or a whole number that differs, or an overwritten argument.
std::optional<Finding> breach_in(const CallTrial& trial);

/// Whether the reference overflows or has a NaN in the candidate's format.
bool defeats_the_reference(const CallTrial& trial);

/// What a trial without a breach has left unjudged.
std::vector<Unjudged> omissions_in(const CallTrial& trial);

/// What a caller of the candidate should know, though it changes no result.
std::vector<std::string> notes_on(const CallTrial& trial);

}  // namespace lockstep
