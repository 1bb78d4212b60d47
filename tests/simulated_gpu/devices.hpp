#pragma once

// A simulated GPU, for tests alone: host memory behind DeviceType::CUDA, in a LibTorch that has no CUDA. A program that
// links this folder has LOCKSTEP_SIMULATED_GPUS of them, or two. All work is done at once, on the CPU's kernels.

#include <ATen/core/Generator.h>
#include <c10/core/Stream.h>

#include <atomic>

namespace lockstep::simulated {

c10::DeviceIndex device_count();

/// The device itself or, if it has no index, this thread's current one.
at::Device resolved(at::Device device = at::kCUDA);

c10::Stream current_stream(at::Device device);
/// The next from a pool, as c10::cuda::getStreamFromPool gives them.
c10::Stream side_stream(at::Device device);

/// How often the host has waited for a device, to copy or to read a result.
std::atomic<std::int64_t>& waits();

/// The CPU generator behind a device's own, or behind the device's default one. Refuses any other.
at::Generator host_generator(const std::optional<at::Generator>& given, at::Device device);

}  // namespace lockstep::simulated
