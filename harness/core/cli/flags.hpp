// The kinds of value that a flag takes. A bad one throws UsageError.
#pragma once

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>

#include "harness/core/engine/options.hpp"

namespace lockstep {

/// Decimal only: CLI11's own conversion would read 010 as 8.
inline std::int64_t whole_number(const std::string& flag, const std::string& text, std::int64_t least,
                                 std::int64_t most) {
  std::int64_t value = 0;
  const char* end = std::to_address(text.end());
  const auto [stop, problem] = std::from_chars(text.data(), end, value);
  if (problem != std::errc() || stop != end || value < least || value > most) {
    throw UsageError(fmt::format("{} {} is not allowed; use a whole number from {} to {}", flag, text, least, most));
  }
  return value;
}

template <class Target>
void add_number(CLI::App& verb, const std::string& flag, Target& target, std::int64_t least, std::int64_t most,
                const std::string& help) {
  const auto read = [=, &target](const std::string& text) { target = whole_number(flag, text, least, most); };
  verb.add_option_function<std::string>(flag, read, fmt::format("{}; up to {}", help, most))->type_name("N");
}

inline void add_numbers(CLI::App& verb, const std::string& flag, std::vector<std::int64_t>& target, std::int64_t most,
                        const std::string& help) {
  const auto read = [=, &target](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) target.push_back(whole_number(flag, text, 1, most));
  };
  verb.add_option_function<std::vector<std::string>>(flag, read, help)
      ->type_name("N,N")
      ->delimiter(',')
      ->allow_extra_args(false);
}

inline std::string reason_for(const std::string& flag, const std::string& text) {
  if (text.find_first_not_of(" \t\n") == std::string::npos)
    throw UsageError(flag + " needs a reason, which the report prints");
  return text;
}

inline void add_text(CLI::App& verb, const std::string& flag, std::string& target, const std::string& type,
                     const std::string& help) {
  verb.add_option(flag, target, help)->type_name(type)->check([type](const std::string& text) {
    return text.empty() ? "it is empty; give a " + type : "";
  });
}

}  // namespace lockstep
