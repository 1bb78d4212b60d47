#pragma once

#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// The `checkpoint` mode: a region keeps only its input, and is computed again in the backward pass.
struct Checkpoint {
  /// The context for the recomputation, given those with which the region began and ended.
  Stage<Context(const Context& before, const Context& after)> rewind = [](const Context& before, const Context&) {
    return before;
  };
};

}  // namespace lockstep
