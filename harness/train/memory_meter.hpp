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

  [[nodiscard]] std::int64_t peak_bytes() const;

 private:
  std::vector<std::pair<at::Device, std::int64_t>> on_gpus_;  ///< what each held before
};

}  // namespace lockstep
