#include "harness/judge/tolerance.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep::tolerance {
namespace {

constexpr double kMargin = 1000;
constexpr double kJitter = 4;
constexpr double kFloat32Margin = 100;
/// With ten bits or fewer, the larger jitter and margin would allow more than the tensor itself.
constexpr double kCoarseJitter = 1;
constexpr double kCoarseMargin = 10;
constexpr double kFloat32Kernel = 32;
constexpr double kJumpMargin = 300;
/// Such a probe flips many decisions itself, so its noise already holds most of the jump.
constexpr double kCoarseJumpMargin = 3;
constexpr double kStorageMargin = 4;

/// Past this allowance the float64 noise is no longer rounding: the probe has broken a tie.
constexpr double kTie = 1e-3;

std::optional<double> in_float64(Kind kind, const Rounding& rounding) {
  const double allowed = kMargin * std::max(rounding.noise, eps(Precision::Float64));
  if (allowed <= kTie) return allowed;
  // Equal forward passes broke their ties alike.
  if ((kind == Kind::Gradient || kind == Kind::GradientNorm) && rounding.forward_gap == 0) return kTie;
  return std::nullopt;
}

double in_narrow_format(Kind kind, const Rounding& rounding) {
  const double unit = eps(rounding.precision);
  const double margin = rounding.precision == Precision::Float32 ? kFloat32Margin : kCoarseMargin;
  const double smooth = std::max(margin * rounding.noise, std::sqrt(unit));
  // A forward gap of d flips a share of about d of the ReLU and pooling decisions, each by a whole term. That moves a
  // gradient by √d, and a single probe may well see no flip at all.
  if (kind == Kind::Gradient || kind == Kind::GradientNorm) {
    return std::max(smooth, (rounding.precision == Precision::Float32 ? kJumpMargin : kCoarseJumpMargin) *
                                std::sqrt(rounding.forward_gap));
  }
  // Other buffers than running averages can follow from a decision too, such as when an iteration stops.
  if (kind == Kind::Buffer) return std::max(smooth, kJumpMargin * std::sqrt(eps(Precision::Float32)));
  return smooth;
}

}  // namespace

double jitter(Precision arithmetic) {
  return eps(arithmetic) * (arithmetic <= Precision::Float32 ? kJitter : kCoarseJitter);
}

std::optional<double> computed(Kind kind, const Rounding& rounding) {
  if (!std::isfinite(rounding.noise)) return std::nullopt;
  return rounding.precision == Precision::Float64 ? in_float64(kind, rounding) : in_narrow_format(kind, rounding);
}

double update(Precision storage, const Gap& increment) {
  const double margin = storage <= Precision::Float32 ? kMargin : kCoarseMargin;
  return eps(storage) * ((kStorageMargin * std::sqrt(increment.origin_squares)) + (margin * increment.reference()));
}

double rate(Precision storage) { return kStorageMargin * eps(storage); }

double initial(Precision storage) { return (storage <= Precision::Float32 ? kMargin : kCoarseMargin) * eps(storage); }

double kernel(Precision format, double terms) {
  // Kernels of ten bits or fewer mostly add up in float32, and round once.
  return format == Precision::Float32 ? kFloat32Kernel + std::sqrt(terms) : 1 + std::log2(terms) / 2;
}

}  // namespace lockstep::tolerance
