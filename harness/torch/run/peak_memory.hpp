#pragma once

#include <cstdint>

#include "harness/torch/run/case.hpp"

namespace lockstep {

/// The bytes that the tensors of a training take, on the device of the process that needs the most.
struct Memory {
  std::int64_t peak = 0;  ///< over its first epoch
  std::int64_t held = 0;  ///< after a step: parameters, gradients, optimizer state, buffers and the average
};

/// Call it under `Production`.
Memory memory_of(const Case& chosen, const TrainingConfig& timed);

}  // namespace lockstep
