#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/core/trace/record.hpp"

namespace lockstep {

/// How the ranks of a training hold one tensor.
struct Placement {
  enum class Kind : std::uint8_t {
    Replicated,  ///< each has all of it, and the copies must have the same bits
    Sharded,     ///< each has a consecutive part along an axis, in the order of the ranks
    Partial,     ///< it is the sum of theirs
    Owned,       ///< the first rank that has it counts; of state, any other copy must have the same bits
  };

  Kind kind = Kind::Replicated;
  std::int64_t axis = 0;
  std::optional<std::vector<std::int64_t>> shape;  ///< of the whole, if it was flattened before it was sharded

  /// As a trace's header has it, such as "sharded:0".
  [[nodiscard]] std::string text() const;
};

/// By key. A tensor that has no entry is replicated.
using Placements = Named<Placement>;

/// One record of the whole training from each rank's own. A replicated tensor is rank 0's, and any copy with other bits
/// stands beside it as replica/RANK/KEY. Throws std::runtime_error if shards or partial sums do not fit together.
Record gather(const std::vector<Record>& ranks, const Placements& placements);

}  // namespace lockstep
