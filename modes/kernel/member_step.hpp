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

/// exp(t) = exp(rest) × power, where the rest is within ±ln(2)/2 and the power is one of 2.
template <class Real>
LOCKSTEP_ANYWHERE void reduce(Real t, Real& rest, Real& power) {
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
  rest = (t - (n * kLogHigh)) - (n * kLogLow);
  power = __builtin_bit_cast(Real, static_cast<Bits>(__builtin_bit_cast(Bits, shifted) << (kSingle ? 23 : 52)));
}

/// The denominators 1 + exp(t) of some members' sigmoids for `count` samples, to within a few eps and with no branch or
/// call. One sigmoid is a chain of 70 cycles, longer than a CPU looks ahead, so each part of it has a loop of its own.
template <int kLanes, int kSamples, class Real>
LOCKSTEP_ANYWHERE void find_denominators(const Real (&weights)[kRows][kLanes], const Real* x, int count,
                                         Real (&outputs)[kSamples * kLanes]) {
  Real powers[kSamples * kLanes];
  for (std::int64_t sample = 0; sample < count; ++sample) {
    const Real x0 = x[2 * sample];
    const Real x1 = x[(2 * sample) + 1];
    LOCKSTEP_LANES
    for (int lane = 0; lane < kLanes; ++lane) {
      const std::int64_t place = (sample * kLanes) + lane;
      reduce((weights[0][lane] * x0) + ((weights[1][lane] * x1) + weights[2][lane]), outputs[place], powers[place]);
    }
  }
  LOCKSTEP_LANES
  for (int i = 0; i < count * kLanes; ++i)
    outputs[i] = (series<0, sizeof(Real) == 4 ? 6 : 12>(outputs[i]) * powers[i]) + 1;
}

/// The losses and gradients of the members from `first` on, by so many samples at a time.
template <int kLanes, int kSamples, class Real>
LOCKSTEP_ANYWHERE void differentiate(const Step<Real>& step, std::int64_t first) {
  Real weights[kRows][kLanes];
  Real sums[kRows][kLanes] = {};
  Real losses[kLanes] = {};
  for (int row = 0; row < kRows; ++row) {
    for (int lane = 0; lane < kLanes; ++lane) weights[row][lane] = -step.weights[(row * step.members) + first + lane];
  }

  for (std::int64_t begin = 0; begin < step.samples; begin += kSamples) {
    const int count = step.samples - begin < kSamples ? static_cast<int>(step.samples - begin) : kSamples;
    const Real* x = step.x + (2 * begin);
    Real outputs[kSamples * kLanes];
    find_denominators<kLanes, kSamples>(weights, x, count, outputs);
    for (std::int64_t sample = 0; sample < count; ++sample) {
      const Real x0 = x[2 * sample];
      const Real x1 = x[(2 * sample) + 1];
      LOCKSTEP_LANES
      for (int lane = 0; lane < kLanes; ++lane) {
        Real& output = outputs[(sample * kLanes) + lane];
        output = 1 / output;
        const Real slope = output - (output * output);
        losses[lane] += output;
        sums[0][lane] += slope * x0;
        sums[1][lane] += slope * x1;
        sums[2][lane] += slope;
      }
    }
    if (step.outputs == nullptr) continue;
    for (int i = 0; i < count * kLanes; ++i)
      step.outputs[((begin + (i / kLanes)) * step.members) + first + (i % kLanes)] = outputs[i];
  }

  for (int lane = 0; lane < kLanes; ++lane) step.losses[first + lane] = losses[lane] * step.share;
  for (int row = 0; row < kRows; ++row) {
    for (int lane = 0; lane < kLanes; ++lane)
      step.gradients[(row * step.members) + first + lane] = sums[row][lane] * step.share;
  }
}

/// Adam, for the members from `begin` to `end`.
template <class Real>
LOCKSTEP_ANYWHERE void update(const Step<Real> step, std::int64_t begin, std::int64_t end) {
  for (int row = 0; row < kRows; ++row) {
    LOCKSTEP_LANES
    for (std::int64_t place = (row * step.members) + begin; place < (row * step.members) + end; ++place) {
      const Real gradient = step.gradients[place];
      const Real mean = step.exp_avg[place] + (step.one_minus_beta1 * (gradient - step.exp_avg[place]));
      const Real square = (step.beta2 * step.exp_avg_sq[place]) + (step.one_minus_beta2 * gradient * gradient);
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
