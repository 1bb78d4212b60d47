#include "harness/core/judge/margins.hpp"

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
constexpr double kCoarseJumpMargin = 6;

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

double of_value(Precision storage) { return kStorageMargin * eps(storage); }

double of_increment(Precision storage) {
  return (storage <= Precision::Float32 ? kMargin : kCoarseMargin) * eps(storage);
}

double of_decay(double memory) { return memory * eps(Precision::Float32); }

double update(Precision storage, const Gap& increment, double memory) {
  const double share = std::max(of_increment(storage), storage == Precision::Float64 ? 0 : of_decay(memory));
  return (of_value(storage) * std::sqrt(increment.origin_squares)) + (share * increment.reference());
}

double rate(Precision storage) { return of_value(std::min(storage, Precision::Float32)); }

double initial(Precision storage) { return of_increment(storage); }

double kernel(Precision format, double terms) {
  // Kernels of ten bits or fewer mostly add up in float32, and round once.
  return format == Precision::Float32 ? kFloat32Kernel + std::sqrt(terms) : 1 + std::log2(terms) / 2;
}

double absorbed(Precision format, double terms) {
  // LibTorch keeps eight running sums in float32. Each addition loses at most half an eps, and the root halves that.
  return terms / 8 / 2 / 2 * eps(Precision::Float32) / eps(format);
}

double stored::agreement(Precision precision, double noise) {
  const double unit = eps(precision);
  return std::min(std::max(kMargin * noise, std::cbrt(unit * unit)), std::max(kTie, 8 * unit));
}

double stored::proof(Precision precision, double noise) { return std::max(std::sqrt(eps(precision)), 1e5 * noise); }

double stored::jump_proof(Precision precision, double feed) {
  // So small a gap flips no decision. Without any, only the rounding of the last phase is left.
  constexpr double kSmooth = 1e-11;
  if (feed == 0) return std::max(std::sqrt(eps(precision)), kMargin * eps(precision));
  feed = std::max(feed, eps(precision));
  return feed <= kSmooth ? proof(precision, feed) : kJumpMargin * std::sqrt(feed);
}

double stored::usual_jump(Precision precision, double feed) {
  if (precision == Precision::Float64) return 0;
  const double jump =
      (precision == Precision::Float32 ? 30 : kCoarseJumpMargin) * std::sqrt(std::max(feed, eps(precision)));
  return std::min(jump, 0.9 * kCoarsestResolution);
}

double stored::least_scale(Precision precision, double feed) {
  return std::max(std::sqrt(eps(precision)), (precision <= Precision::Float32 ? 30 : kCoarseMargin) * feed);
}

}  // namespace lockstep::tolerance
