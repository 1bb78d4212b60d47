#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep {

enum class Cause : std::uint8_t {
  InputsDiffer,
  InitialStateDiffers,
  ForwardDiffers,
  BatchStatistics,
  RandomStream,
  MissingGradient,
  GradientScale,
  GradientDiffers,
  LearningRate,
  NoUpdate,
  UpdateScale,
  UpdateDiffers,
  StaleState,
  ReplicasDiffer,
  KernelError,
  NonFinite,
  NotRepeatable,
  Unknown,
};

/// The name that results give to the cause.
std::string_view id_of(Cause cause);

/// Where to look, for one who has just been told the cause.
std::string_view advice_for(Cause cause);

}  // namespace lockstep
