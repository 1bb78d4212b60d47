// Each copy to or from a GPU waits for it, which costs far more than the copy where processes share that GPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace lockstep {

/// A larger tensor is worth a wait of its own, and is not worth a second place in the device's memory.
inline constexpr std::int64_t kMostElementsTogether = 1 << 20;

/// The same tensors. The small and dense ones are now on that device, after one copy for each place and dtype.
std::vector<at::Tensor> moved_together(std::vector<at::Tensor> tensors, at::Device device);

/// The values of tensors with one element each.
std::vector<double> numbers_in(const std::vector<at::Tensor>& scalars);

}  // namespace lockstep
