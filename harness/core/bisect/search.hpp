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

using TryCommit = std::function<Mark(const std::string& good, const std::string& commit)>;

/// Halves the commits that descend from `good`, up to `bad`, which is tried first. If that ends at a merge, it goes on
/// in the merged branch. A branch that forked earlier lacks what `good` has gained since, so it is held to the fork.
Culprit search(const Repository& repository, const std::string& good, const std::string& bad,
               const TryCommit& try_commit);

}  // namespace lockstep
