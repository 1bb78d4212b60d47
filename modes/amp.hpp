#pragma once

#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// The modes `amp-bf16` and `amp-fp16`: the forward pass runs under autocast.
struct Amp {
  /// At the end of a region, which is when the cached casts of the weights are dropped.
  Stage<void()> leave;
};

/// The dynamic loss scale of `amp-fp16`, after torch.amp.GradScaler.
struct LossScaler {
  /// The step that a check makes overflow, since float64 never would.
  static constexpr std::int64_t kPlantedOverflow = 1;

  at::Tensor scale;
  at::Tensor overflowed;
  /// Divides the gradients by the scale, and sets `overflowed`.
  Stage<void()> unscale;
  /// Does that and `clip`, in the right order.
  Stage<void(const std::function<void()>& clip)> unscale_and_clip;
  /// Runs in place of the update of a step that overflowed.
  Stage<void()> skip = [] {};
};

}  // namespace lockstep
