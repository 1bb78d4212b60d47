#pragma once

#include <functional>

#include "harness/torch/train/config.hpp"

namespace lockstep {

/// The seconds from an idle device until it has finished all that `work` queued on it.
double seconds_of(const TrainingConfig& config, const std::function<void()>& work);

}  // namespace lockstep
