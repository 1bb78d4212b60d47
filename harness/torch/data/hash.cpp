#include "harness/torch/data/hash.hpp"

#include <ATen/ATen.h>

#include <span>

namespace lockstep {
namespace {

// The constants of SplitMix64 (Steele, Lea and Flood, 2014).
constexpr std::uint64_t kGolden = 0x9e3779b97f4a7c15;
constexpr std::uint64_t kFirst = 0xbf58476d1ce4e5b9;
constexpr std::uint64_t kSecond = 0x94d049bb133111eb;

std::uint64_t scramble(std::uint64_t counter) {
  std::uint64_t z = (counter + 1) * kGolden;
  z = (z ^ (z >> 30U)) * kFirst;
  z = (z ^ (z >> 27U)) * kSecond;
  return z ^ (z >> 31U);
}

/// z ^= z >> bits. Tensors are signed, so the copies of the sign bit are masked off.
void fold(at::Tensor& z, int bits) {
  const auto mask = static_cast<std::int64_t>(~std::uint64_t{0} >> static_cast<unsigned>(bits));
  z = z.bitwise_xor(z.bitwise_right_shift(bits).bitwise_and(mask));
}

}  // namespace

std::int64_t stream_key(std::int64_t seed, Purpose purpose, std::int64_t index) {
  const std::uint64_t of_purpose = scramble(scramble(seed) + static_cast<std::uint64_t>(purpose));
  // With the top bits clear, a member's number can be added without overflow.
  return static_cast<std::int64_t>(scramble(of_purpose + index) >> 2U);
}

at::Tensor scramble(const at::Tensor& counters) {
  // The same in one loop, where no device or transform needs the operators.
  if (counters.is_cpu() && !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    at::Tensor bits = counters.clone(at::MemoryFormat::Contiguous);
    for (std::int64_t& each : std::span(bits.data_ptr<std::int64_t>(), bits.numel()))
      each = static_cast<std::int64_t>(scramble(static_cast<std::uint64_t>(each)));
    return bits;
  }
  at::Tensor z = (counters + 1).mul_(static_cast<std::int64_t>(kGolden));
  fold(z, 30);
  z.mul_(static_cast<std::int64_t>(kFirst));
  fold(z, 27);
  z.mul_(static_cast<std::int64_t>(kSecond));
  fold(z, 31);
  return z;
}

}  // namespace lockstep
