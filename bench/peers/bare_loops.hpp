#pragma once

#include <cstdint>
#include <functional>

#include "harness/train/job.hpp"

namespace lockstep {

/// Takes one training step at each call.
using Stepper = std::function<void()>;

/// The scenario as one would write it on LibTorch alone, on the job's batches. It is ensemble, vgg16 or resnet50.
Stepper bare_loop(const std::string& scenario, const Job& job);

}  // namespace lockstep
