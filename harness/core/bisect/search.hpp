#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "harness/core/bisect/repository.hpp"

namespace lockstep {

enum class Mark : std::uint8_t { Good, Bad, PassedOver };

struct Culprit {
  std::optional<std::string> commit;  ///< the first that is bad
  std::vector<std::string> untried;   ///< those that were passed over, and could be bad before it
};

/// Halves the commits after `good`, up to `bad`, which is tried first.
Culprit search(const Repository& repository, const std::string& good, const std::string& bad,
               const std::function<Mark(const std::string&)>& try_commit);

}  // namespace lockstep
