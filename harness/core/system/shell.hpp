#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

/// As a shell matches, except that `*` also matches a slash.
bool matches(const std::string& pattern, const std::string& name);

/// Whether the pattern matches a case or its scenario.
bool selects(const std::string& pattern, const std::string& name);

/// The words as a shell must be given them.
std::string quoted_for_shell(const std::vector<std::string>& words);

/// The command that runs this program again, with these arguments.
std::string own_command(std::vector<std::string> arguments);

/// The checkout whose launcher started this program, if one did.
std::optional<std::filesystem::path> checkout();

}  // namespace lockstep
