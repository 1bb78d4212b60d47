#pragma once

#include "harness/torch/train/config.hpp"

namespace lockstep {

/// Tries the scenario alone on a few samples, on the training's device. A mistake in it would otherwise show as a
/// divergence of the mode, or not at all, since both sides share it. Throws std::runtime_error, with the mistake and
/// what to do.
void vet_scenario(const TrainingConfig& config);

}  // namespace lockstep
