#pragma once

#include "tests/simulated_gpu/launch.hpp"

namespace lockstep::simulated {

/// The efficient, flash and cuDNN kernels behind scaled_dot_product_attention, forward and backward.
bool is_simulated_attention(const c10::OperatorHandle& op);

torch::jit::Stack attend(const Launch& launch);

/// A test's way to break them: it may change the output, or the three gradients, of a launch.
std::function<void(const Launch&, torch::jit::Stack& results)>& attention_defect();

}  // namespace lockstep::simulated
