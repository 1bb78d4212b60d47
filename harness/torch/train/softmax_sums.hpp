#pragma once

#include "harness/torch/train/interceptor.hpp"

namespace lockstep {

/// A handler that, in 16 bits, rounds the sum which the backward pass of a softmax subtracts from each row.
///
/// Fused attention takes that sum from its rounded output. A row's gradients then no longer add up to zero, and keys
/// with a large mean magnify what is left. Plain code would not show that error, however large it may rightly be.
void round_softmax_sums(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace lockstep
