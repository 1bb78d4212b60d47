#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <string>

namespace lockstep {

/// An exception's message, without LibTorch's backtrace.
std::string message_of(const std::exception& error);

/// Leaves a user's function on purpose. It is no std::exception, and `blamed` lets it pass.
struct EarlyExit {};

/// The first sentence of a message, if it says that LibTorch has no kernel for something.
std::optional<std::string> missing_kernel(const std::string& message);

/// In a catch block: throws the same as a std::runtime_error that begins with `where`.
[[noreturn]] void rethrow_from(const std::string& where);

/// A user's function, whose exceptions say where they came from. An empty one stays empty.
template <class Result, class... Arguments>
std::function<Result(Arguments...)> blamed(std::function<Result(Arguments...)> function, std::string where) {
  if (!function) return nullptr;
  return [function = std::move(function), where = std::move(where)](Arguments... arguments) {
    try {
      return function(std::forward<Arguments>(arguments)...);
    } catch (...) {
      rethrow_from(where);
    }
  };
}

}  // namespace lockstep
