#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>

namespace lockstep {

/// "1 step", "2 steps".
inline std::string so_many(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

/// What to do about a count that is too large.
inline std::string use_up_to(std::int64_t most) { return most > 1 ? fmt::format("use 1 to {}", most) : "use 1"; }

}  // namespace lockstep
