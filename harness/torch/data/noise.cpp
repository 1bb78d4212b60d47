#include <ATen/ATen.h>

#include <lockstep/noise.hpp>
#include <numbers>

#include "harness/torch/data/hash.hpp"

namespace lockstep {
namespace {

// Float32 holds 24 bits exactly, so every format from it upwards draws the same numbers, and none rounds up to 1.
constexpr std::int64_t kLevels = 0x1000000;

}  // namespace

std::vector<at::Tensor>& detail::draws_of(Noise& noise) { return noise.draws_; }

Noise::Noise(detail::Source source)
    : stream_(std::move(source.stream)), samples_(std::move(source.samples)), dtype_(source.dtype) {}

at::Tensor Noise::next_key() { return scramble(scramble(stream_) + static_cast<std::int64_t>(draws_.size())); }

at::Tensor Noise::bits(at::IntArrayRef shape) {
  const at::Tensor keys = scramble(samples_ + next_key());
  draws_.push_back(keys);
  std::vector<std::int64_t> whole{samples_.size(0)};
  whole.insert(whole.end(), shape.begin(), shape.end());
  return scramble(keys.unsqueeze(1) + at::arange(c10::multiply_integers(shape), samples_.options())).view(whole);
}

at::Tensor Noise::uniform(at::IntArrayRef shape) {
  // A narrower format gets fewer levels, for the same reason.
  const std::int64_t step = dtype_ == at::kBFloat16 ? kLevels / 0x100 : 1;
  return bits(shape).bitwise_and(kLevels - step).to(dtype_) / kLevels;
}

at::Tensor Noise::normal(at::IntArrayRef shape) {
  // The centres of the levels lie strictly inside (−1, 1).
  const at::Tensor centred =
      (bits(shape).bitwise_and(kLevels - 1) * 2 + (1 - kLevels)).to(at::promote_types(dtype_, at::kFloat)) / kLevels;
  return (centred.erfinv() * std::numbers::sqrt2).to(dtype_);
}

at::Tensor Noise::integers(std::int64_t bound, at::IntArrayRef shape) { return bits(shape).remainder(bound); }

double Noise::shared_uniform() {
  const at::Tensor key = next_key();
  draws_.push_back(at::zeros_like(samples_) + key);
  return key.bitwise_and(kLevels - 1).item<double>() / kLevels;
}

}  // namespace lockstep
