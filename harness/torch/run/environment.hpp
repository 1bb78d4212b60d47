#pragma once

#include <lockstep/named.hpp>
#include <string>

namespace lockstep {

/// The machine and the software that a result came from, and when.
Named<std::string> describe_environment();

}  // namespace lockstep
