#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace lockstep::gpu {

using Copy = std::function<at::Tensor(const at::Tensor&, at::Device)>;

/// Throws unless a copy from each device to each other one delivers its bytes. Peer-to-peer transfers can fail in
/// silence, as under a badly set IOMMU, and that would be blamed on the mode.
void prove_copies(
    const std::vector<at::Device>& devices,
    const Copy& copy = [](const at::Tensor& tensor, at::Device device) { return tensor.to(device); });

/// Integers that differ by position and by `seed`, small enough to be summed exactly in float32.
at::Tensor test_pattern(std::int64_t seed);

}  // namespace lockstep::gpu
