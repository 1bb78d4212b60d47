#include "harness/core/system/shell.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

namespace lockstep {

bool matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool selects(const std::string& pattern, const std::string& name) {
  return matches(pattern, name) || matches(pattern + "/*", name);
}

std::string quoted_for_shell(const std::vector<std::string>& words) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("_./+:=@-").find(static_cast<char>(c)) != std::string_view::npos;
  };
  std::string line;
  for (const std::string& word : words) {
    const char* quote = !word.empty() && std::ranges::all_of(word, is_plain) ? "" : "'";
    line.append(line.empty() ? "" : " ").append(quote);
    for (const char c : word) line += c == '\'' ? R"('\'')" : std::string(1, c);
    line += quote;
  }
  return line;
}

std::string own_command(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), program_invocation_name);
  return quoted_for_shell(arguments);
}

std::optional<std::filesystem::path> checkout() {
  const char* folder = std::getenv("LOCKSTEP_CHECKOUT");
  return folder != nullptr ? std::optional<std::filesystem::path>(folder) : std::nullopt;
}

}  // namespace lockstep
