#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <type_traits>

namespace lockstep {

/// As HTML and XML must be given it, in an element or an attribute.
std::string escaped(const std::string& text);

/// HTML. Text gets into it only through `markup`.
struct Markup {
  std::string source;

  Markup& operator+=(const Markup& more) {
    source += more.source;
    return *this;
  }
};

/// Fills a pattern as fmt::format does. Every argument but a number or a Markup is escaped.
template <class... Arguments>
Markup markup(const char* pattern, const Arguments&... arguments) {
  [[maybe_unused]] const auto safe = []<class Argument>(const Argument& argument) {
    if constexpr (std::is_same_v<Argument, Markup>) {
      return std::string_view(argument.source);
    } else if constexpr (std::is_arithmetic_v<Argument>) {
      return argument;
    } else {
      return escaped(std::string(argument));
    }
  };
  return {fmt::format(fmt::runtime(pattern), safe(arguments)...)};
}

}  // namespace lockstep
