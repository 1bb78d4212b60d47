#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <lockstep/named.hpp>
#include <string>

namespace lockstep::gpu {

/// What LibTorch offers only through CUDA's own headers.
class Runtime {
 public:
  using Work = std::function<void()>;

  Runtime() = default;
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  virtual ~Runtime() = default;

  [[nodiscard]] virtual std::int64_t count() const = 0;
  /// Why `count` is zero.
  [[nodiscard]] virtual std::string why_none() const = 0;
  /// The tests' devices are host memory. They launch no CUDA kernel, and must never be timed or reported as GPUs.
  [[nodiscard]] virtual bool simulated() const { return false; }

  /// The GPUs' names, and the versions of the driver, CUDA, cuDNN and NCCL.
  [[nodiscard]] virtual Named<std::string> describe() const = 0;
  /// The same for one GPU in every process on every machine, and different for any other.
  [[nodiscard]] virtual std::string identity(at::Device device) const = 0;

  /// The bytes that this process has taken from a GPU's allocator: now, and at most since `reset_peak`.
  [[nodiscard]] virtual std::int64_t allocated(at::Device device) const = 0;
  [[nodiscard]] virtual std::int64_t peak(at::Device device) const = 0;
  virtual void reset_peak(at::Device device) const = 0;

  /// Runs `warm_up` and then records `work`, both on a side stream. Returns what replays the recording on the current
  /// stream. Recording executes nothing.
  [[nodiscard]] virtual Work capture(at::Device device, const Work& warm_up, const Work& work) const = 0;
};

/// Throws std::logic_error in a build without CUDA, where `count` is zero.
const Runtime& runtime();

/// For the tests, before anything has asked for a GPU.
void replace_runtime(const Runtime& other);

// These hold in any build.
std::int64_t count();
std::string why_none();
bool simulated();

}  // namespace lockstep::gpu
