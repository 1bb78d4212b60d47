#pragma once

#include <cstdint>

#include "harness/torch/run/case.hpp"

namespace lockstep {

/// The most memory that the tensors of a training take on any one device of any one process, over its first epoch.
/// Call it under `Production`.
std::int64_t peak_bytes_of(const Case& chosen, const TrainingConfig& timed);

}  // namespace lockstep
