#pragma once

#include <stdexcept>

namespace lockstep {

/// Input that cannot be run. The message names the flag, the value and what is allowed.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace lockstep
