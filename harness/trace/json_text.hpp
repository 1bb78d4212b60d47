#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace lockstep {

inline constexpr int kDeepestJson = 32;

/// Throws std::runtime_error if the text is no JSON object, nests deeper than the limit, or repeats a field of the
/// outermost object.
nlohmann::json parse_object(std::string_view text);

}  // namespace lockstep
