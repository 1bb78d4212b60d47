#pragma once

#include "harness/torch/gpu/gpu.hpp"

namespace lockstep::gpu {

/// Null in a build without CUDA.
const Runtime* cuda_runtime();

}  // namespace lockstep::gpu
