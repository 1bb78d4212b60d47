#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>

namespace lockstep {

/// LibTorch's global generator, which is put back as it was at the end of the scope.
class KeptGenerator {
 public:
  KeptGenerator() = default;
  KeptGenerator(const KeptGenerator&) = delete;
  KeptGenerator& operator=(const KeptGenerator&) = delete;
  ~KeptGenerator() { generator_.set_state(state_); }

  void seed(std::uint64_t seed) { generator_.set_current_seed(seed); }

 private:
  at::Generator generator_ = at::detail::getDefaultCPUGenerator();
  at::Tensor state_ = generator_.get_state();
};

}  // namespace lockstep
