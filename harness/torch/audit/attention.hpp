#pragma once

// A GPU's attention kernels have no float64. Some refuse it, and cuDNN's reads it as float16. So the audit holds them
// to LibTorch's math path instead.

#include <ATen/core/dispatch/Dispatcher.h>

#include <vector>

namespace lockstep {

bool is_gpu_attention(const c10::OperatorHandle& op);

/// What such a kernel should return for these float64 arguments: the output of a forward pass, or the gradients of a
/// backward one. Throws c10::Error for a form that the math path lacks, such as packed sequences.
std::vector<c10::IValue> attention_by_math(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace lockstep
