#pragma once

#include <cstdint>
#include <lockstep/named.hpp>
#include <string>

namespace lockstep {

/// The machine that a result came from, and when.
Named<std::string> describe_machine();

/// The bytes of memory that this process and its children could still get, within their container too.
std::int64_t available_memory();

}  // namespace lockstep
