#pragma once

#include <cstdint>
#include <optional>

#include "harness/core/trace/precision.hpp"

namespace lockstep {

/// What the rules may know of a training besides its tensors. It has no name of a case, a mode or a fault.
struct Setup {
  Formats formats;
  /// The user wrote the loop, so only what hooks can see of it is known, and it may change its state between steps.
  bool own_loop = false;
  bool scales_loss = false;                      ///< and skips the update of a step whose gradients overflow
  std::optional<std::int64_t> planted_overflow;  ///< a step that was made to overflow
  bool statistics_per_replica = false;           ///< so the replicas' running statistics may differ after a step
  std::int64_t least_steps = 1;                  ///< fewer do not reach what the mode is about
  std::int64_t replicas = 0;                     ///< zero if that is not known
  bool has_float64 = true;                       ///< the candidate can run in it

  /// Whether a gradient that is not finite may skip the update of this step. Float64 has no overflow of its own.
  [[nodiscard]] bool may_skip(std::int64_t step) const {
    return step == planted_overflow || (scales_loss && formats.storage != Precision::Float64);
  }
};

}  // namespace lockstep
