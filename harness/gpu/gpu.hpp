#pragma once

// All that needs CUDA's own headers. In a build without them there are no GPUs, and nothing else here is called.

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <lockstep/named.hpp>
#include <string>

namespace lockstep::gpu {

std::int64_t count();

/// Why `count` is zero.
std::string why_none();

/// The GPUs' names, and the versions of the driver, CUDA, cuDNN and NCCL. Empty if there is no GPU.
Named<std::string> describe();

/// The same for one GPU in every process on every machine, and different for any other.
std::string identity(at::Device device);

/// The bytes in this process's tensors on a GPU: now, and at most since `reset_peak`.
std::int64_t allocated(at::Device device);
std::int64_t peak(at::Device device);
void reset_peak(at::Device device);

/// Runs `warm_up` and then records `work`, both on a side stream. Returns what replays the recording on the current
/// stream. Recording executes nothing.
std::function<void()> capture(at::Device device, const std::function<void()>& warm_up,
                              const std::function<void()>& work);

}  // namespace lockstep::gpu
