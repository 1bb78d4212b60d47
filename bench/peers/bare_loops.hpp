#pragma once

#include <cstdint>
#include <functional>

#include "harness/torch/train/config.hpp"

namespace lockstep {

/// Takes one training step at each call.
using Stepper = std::function<void()>;

/// The scenario as one would write it on LibTorch alone, on the training's batches. It is ensemble, vgg16 or resnet50.
Stepper bare_loop(const std::string& scenario, const TrainingConfig& config);

}  // namespace lockstep
