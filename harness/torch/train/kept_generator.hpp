#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <vector>

namespace lockstep {

/// LibTorch's global generators for the CPU and for a device, which are put back as they were at the end of the scope.
class KeptGenerator {
 public:
  explicit KeptGenerator(at::Device device = at::kCPU) {
    keep(at::kCPU);
    if (!device.is_cpu()) keep(device);
  }
  KeptGenerator(const KeptGenerator&) = delete;
  KeptGenerator& operator=(const KeptGenerator&) = delete;
  ~KeptGenerator() {
    for (auto& [generator, state] : kept_) generator.set_state(state);
  }

  void seed(std::uint64_t seed) {
    for (auto& [generator, state] : kept_) generator.set_current_seed(seed);
  }

  /// Whether anything has drawn from them since they were kept.
  [[nodiscard]] bool moved() const {
    return std::ranges::any_of(kept_, [](const auto& one) { return !one.first.get_state().equal(one.second); });
  }

 private:
  void keep(at::Device device) {
    const at::Generator& generator = at::globalContext().defaultGenerator(device);
    kept_.emplace_back(generator, generator.get_state());
  }

  std::vector<std::pair<at::Generator, at::Tensor>> kept_;
};

}  // namespace lockstep
