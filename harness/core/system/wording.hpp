#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace lockstep {

/// "1 step", "2 steps".
inline std::string so_many(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

/// "a, b, c and 4 more".
inline std::string first_few(const std::vector<std::string>& names) {
  const std::size_t shown = std::min<std::size_t>(names.size(), 3);
  return fmt::format("{}{}", fmt::join(std::span(names).first(shown), ", "),
                     shown < names.size() ? fmt::format(" and {} more", names.size() - shown) : "");
}

/// A relative error, as "5.1%" or "3.2e-05".
inline std::string as_share(double error) {
  if (error < 1e-3) return error == 0 ? "0" : fmt::format("{:.1e}", error);
  return error < 0.1 ? fmt::format("{:.2g}%", 100 * error) : fmt::format("{:.0f}%", 100 * error);
}

/// What to do about a count that is too large.
inline std::string use_up_to(std::int64_t most) { return most > 1 ? fmt::format("use 1 to {}", most) : "use 1"; }

}  // namespace lockstep
