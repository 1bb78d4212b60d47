#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "harness/gpu/gpu.hpp"

namespace lockstep::gpu {

/// The most memory that tensors made since its construction have taken on any one of the GPUs among `devices`.
class MemoryMeter {
 public:
  explicit MemoryMeter(const std::vector<at::Device>& devices) {
    for (const at::Device device : devices) {
      if (!device.is_cuda()) continue;
      reset_peak(device);
      before_.emplace_back(device, allocated(device));
    }
  }

  [[nodiscard]] std::optional<std::int64_t> peak_bytes() const {
    std::optional<std::int64_t> most;
    for (const auto& [device, before] : before_) most = std::max(most.value_or(0), peak(device) - before);
    return most;
  }

 private:
  std::vector<std::pair<at::Device, std::int64_t>> before_;
};

}  // namespace lockstep::gpu
