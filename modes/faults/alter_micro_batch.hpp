#pragma once

#include <functional>

#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// A fault that changes each micro-batch on its way into the forward pass.
inline std::function<void(Loop&)> alter_micro_batch(std::function<void(const TrainingConfig&, MicroBatch&)> alter) {
  return [alter = std::move(alter)](Loop& loop) {
    loop.forward.wrap([&loop, alter](const auto& forward, MicroBatch micro_batch) {
      alter(loop.config, micro_batch);
      return forward(micro_batch);
    });
  };
}

}  // namespace lockstep
