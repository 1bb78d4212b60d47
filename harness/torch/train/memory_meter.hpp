#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <vector>

namespace lockstep {

/// The most memory that tensors made while it lives have taken on any one of `devices`. On the CPU it slows each
/// allocation, so nothing should be timed meanwhile. One at a time.
class MemoryMeter {
 public:
  explicit MemoryMeter(const std::vector<at::Device>& devices);
  MemoryMeter(const MemoryMeter&) = delete;
  MemoryMeter& operator=(const MemoryMeter&) = delete;
  ~MemoryMeter();

  /// What is taken now, on the first of the devices.
  [[nodiscard]] std::int64_t bytes() const;
  /// Ask once those tensors are gone.
  [[nodiscard]] std::int64_t peak_bytes() const;

 private:
  std::vector<at::Device> gpus_;
};

}  // namespace lockstep
