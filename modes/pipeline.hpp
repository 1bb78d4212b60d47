#pragma once

#include <deque>

#include "harness/torch/train/loop.hpp"
#include "modes/stage_pass.hpp"
#include "modes/stages.hpp"

namespace lockstep {

/// The `pipeline` mode, after PipeDream-Flush. Each rank holds consecutive regions of the model. Once the pipeline is
/// full, it takes one micro-batch forward and one backward in turn.
struct Pipeline {
  /// A micro-batch between its forward and its backward pass.
  struct InFlight {
    MicroBatch micro_batch;
    Pass pass;
    std::unique_ptr<StagePass> stage;
  };

  Stages stages;
  StagePass* running = nullptr;

  /// Takes out the micro-batch whose gradient arrives next.
  Stage<InFlight(std::deque<InFlight>&)> next_backward;
  /// After the step's last backward pass.
  Stage<void()> sum_tied_gradients;
  /// Whether this stage counts a parameter's gradient in the norm.
  Stage<bool(const std::string& name)> counts;
  /// The norm of the whole gradient, from that of this stage's.
  Stage<at::Tensor(const at::Tensor& own)> global_norm;
};

}  // namespace lockstep
