#include "harness/torch/gpu/links.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <stdexcept>

namespace lockstep::gpu {

at::Tensor test_pattern(std::int64_t seed) {
  return ((at::arange(1'000'003, at::kLong) + (seed * 7919)) % 1021 + 1).to(at::kFloat);
}

void prove_copies(const std::vector<at::Device>& devices, const Copy& copy) {
  std::int64_t seed = 0;
  for (std::size_t from = 0; from < devices.size(); ++from) {
    for (std::size_t to = 0; to < devices.size(); ++to) {
      if (from == to) continue;
      const at::Tensor sent = test_pattern(++seed);
      if (copy(sent.to(devices[from]), devices[to]).cpu().equal(sent)) continue;
      throw std::runtime_error(fmt::format(
          "a copy from GPU {} to GPU {} delivers other bytes than were sent, so no training across them can be right. "
          "Check the machine's IOMMU and PCIe ACS settings.",
          from, to));
    }
  }
}

}  // namespace lockstep::gpu
