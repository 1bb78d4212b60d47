#pragma once

#include <lockstep/named.hpp>
#include <string>

namespace lockstep {

/// The machine that a result came from, and when.
Named<std::string> describe_machine();

}  // namespace lockstep
