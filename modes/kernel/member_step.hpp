// The arithmetic of the `kernel` mode: one whole training step of some members of the scenario `ensemble`. A CPU runs
// it on a block of members, one a vector lane, and a GPU on one member a thread. It needs nothing of LibTorch.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define LOCKSTEP_ANYWHERE __host__ __device__ __forceinline__
#define LOCKSTEP_LANES
#else
#define LOCKSTEP_ANYWHERE [[gnu::always_inline]] inline
#define LOCKSTEP_LANES _Pragma("omp simd")
#endif

namespace lockstep::kernel {

/// A member has two weights and a bias. Each state has a row for each of these, and a column a member.
inline constexpr int kRows = 3;

template <class Real>
struct Step {
  Real* weights;
  Real* exp_avg;
  Real* exp_avg_sq;
  Real* gradients;
  Real* losses;   ///< one a member
  Real* outputs;  ///< a row a sample, or null
  const Real* x;  ///< samples × 2
  std::int64_t members;
  std::int64_t samples;
  Real share;  ///< of a sample in the loss
  Real one_minus_beta1;
  Real beta2;
  Real one_minus_beta2;
  Real step_size;  ///< the rate over the first bias correction
  Real inverse_root_of_correction;
  Real eps;
};

/// The Taylor series of exp(r) from the power `kFrom` to `kTo`, over r^kFrom.
template <int kFrom, int kTo, class Real>
LOCKSTEP_ANYWHERE Real series(Real r, double coefficient = 1) {
  if constexpr (kFrom == kTo) {
    return static_cast<Real>(coefficient);
  } else {
    return (series<kFrom + 1, kTo>(r, coefficient / (kFrom + 1)) * r) + static_cast<Real>(coefficient);
  }
}

/// 1/(1 + exp(t)) to within a few eps, with no branch or call to keep it from being vectorised.
template <class Real>
LOCKSTEP_ANYWHERE Real sigmoid_of_minus(Real t) {
  constexpr bool kSingle = sizeof(Real) == 4;
  using Bits = std::conditional_t<kSingle, std::uint32_t, std::uint64_t>;
  constexpr Real kLimit = kSingle ? 87 : 708;  // exp stays a normal number
  // Adding this rounds to a whole number n, and leaves the exponent of 2^n in the lowest bits.
  constexpr Real kShift = kSingle ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  // ln 2 in two parts, of which the first times n is exact.
  constexpr Real kLogHigh = kSingle ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  constexpr Real kLogLow = kSingle ? 0x1.7f7d1cp-20 : 0x1.a39ef35793c76p-33;

  t = t > kLimit ? kLimit : t;
  t = t < -kLimit ? -kLimit : t;
  const Real shifted = (t * static_cast<Real>(1.4426950408889634)) + kShift;
  const Real n = shifted - kShift;
  const Real r = (t - (n * kLogHigh)) - (n * kLogLow);
  const auto power =
      __builtin_bit_cast(Real, static_cast<Bits>(__builtin_bit_cast(Bits, shifted) << (kSingle ? 23 : 52)));
  return 1 / ((series<0, kSingle ? 6 : 12>(r) * power) + 1);
}

/// Forward, backward and Adam for the members from `first` on.
template <int kLanes, class Real>
LOCKSTEP_ANYWHERE void train(const Step<Real>& step, std::int64_t first) {
  Real weights[kRows][kLanes];
  Real sums[kRows][kLanes] = {};
  Real losses[kLanes] = {};
  for (int row = 0; row < kRows; ++row) {
    for (int lane = 0; lane < kLanes; ++lane) weights[row][lane] = -step.weights[(row * step.members) + first + lane];
  }

  for (std::int64_t sample = 0; sample < step.samples; ++sample) {
    const Real x0 = step.x[2 * sample];
    const Real x1 = step.x[(2 * sample) + 1];
    Real outputs[kLanes];
    LOCKSTEP_LANES
    for (int lane = 0; lane < kLanes; ++lane)
      outputs[lane] = sigmoid_of_minus((weights[0][lane] * x0) + ((weights[1][lane] * x1) + weights[2][lane]));
    LOCKSTEP_LANES
    for (int lane = 0; lane < kLanes; ++lane) {
      const Real slope = outputs[lane] - (outputs[lane] * outputs[lane]);
      losses[lane] += outputs[lane];
      sums[0][lane] += slope * x0;
      sums[1][lane] += slope * x1;
      sums[2][lane] += slope;
    }
    if (step.outputs == nullptr) continue;
    for (int lane = 0; lane < kLanes; ++lane) step.outputs[(sample * step.members) + first + lane] = outputs[lane];
  }

  for (int lane = 0; lane < kLanes; ++lane) step.losses[first + lane] = losses[lane] * step.share;
  for (int row = 0; row < kRows; ++row) {
    LOCKSTEP_LANES
    for (int lane = 0; lane < kLanes; ++lane) {
      const std::int64_t place = (row * step.members) + first + lane;
      const Real gradient = sums[row][lane] * step.share;
      const Real mean = step.exp_avg[place] + (step.one_minus_beta1 * (gradient - step.exp_avg[place]));
      const Real square = (step.beta2 * step.exp_avg_sq[place]) + (step.one_minus_beta2 * gradient * gradient);
      step.gradients[place] = gradient;
      step.exp_avg[place] = mean;
      step.exp_avg_sq[place] = square;
      step.weights[place] -= step.step_size * mean / ((std::sqrt(square) * step.inverse_root_of_correction) + step.eps);
    }
  }
}

/// Queues the step of all members on a CUDA stream.
void launch(const Step<float>& step, void* stream);
void launch(const Step<double>& step, void* stream);

}  // namespace lockstep::kernel
