#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace lockstep {

inline constexpr int kDeepestJson = 32;

/// Throws std::runtime_error if the text is no JSON object, nests deeper than the limit, or repeats a field of the
/// outermost object.
nlohmann::json parse_object(std::string_view text);

/// With U+FFFD for whatever is not UTF-8.
std::string as_utf8(const std::string& bytes);

/// Indented, with a last line end, and likewise in UTF-8.
std::string text_of(const nlohmann::ordered_json& json);

}  // namespace lockstep
