#pragma once

#include "harness/core/trace/trace.hpp"

namespace lockstep {

/// The mistakes that one run shows by itself. Where the other side agrees with it, both have them.
std::vector<std::string> warnings_from(const Trace& run);

}  // namespace lockstep
