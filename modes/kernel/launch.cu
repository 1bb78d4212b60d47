#include "modes/kernel/member_step.hpp"

namespace lockstep::kernel {
namespace {

constexpr int kThreads = 128;

/// Neighbouring threads hold neighbouring members, so every load and store is coalesced.
template <class Real>
__global__ void train_members(Step<Real> step) {
  const std::int64_t member = (static_cast<std::int64_t>(blockIdx.x) * kThreads) + threadIdx.x;
  if (member >= step.members) return;
  differentiate<1, 1>(step, member);
  update(step, member, member + 1);
}

template <class Real>
void queue(const Step<Real>& step, void* stream) {
  const auto blocks = static_cast<unsigned>((step.members + kThreads - 1) / kThreads);
  train_members<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(step);
}

}  // namespace

void launch(const Step<float>& step, void* stream) { queue(step, stream); }
void launch(const Step<double>& step, void* stream) { queue(step, stream); }

}  // namespace lockstep::kernel
