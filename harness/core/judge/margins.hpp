// Every margin that decides a verdict or a cause, with its reason. They are empirical: docs/measurements.md gives the
// sweeps that hold them.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "harness/core/judge/gap.hpp"
#include "harness/core/trace/key.hpp"
#include "harness/core/trace/precision.hpp"

namespace lockstep::tolerance {

// What any pass must show.

/// With a larger share of the gradient tensors unjudged, too much of the model went unchecked.
inline constexpr double kMostUnjudged = 0.05;
/// A check that would miss an error as large as the gradient shows nothing.
inline constexpr double kCoarsestResolution = 1;
/// A pass with a working resolution above this is called coarse.
inline constexpr double kCoarse = 0.1;
/// A check that is this sharp is worth no further runs of a user's training.
inline constexpr double kSharp = 1e-3;

// The probed rules.

/// A probe moves each parameter and input by up to this many eps, so that nearly every element changes.
inline constexpr double kJitter = 4;
/// With ten bits or fewer, the larger jitter would allow more than the tensor itself.
inline constexpr double kCoarseJitter = 1;
/// One probe samples the rounding once, and another order of the sums can give far more. Float64 has room to spare.
inline constexpr double kMargin = 1000;
/// Float32 has less room, and further probes answer for what one misses.
inline constexpr double kFloat32Margin = 100;
/// With ten bits or fewer, a larger margin would allow more than the tensor itself.
inline constexpr double kCoarseMargin = 10;
/// A forward error of d flips a share of about d of the ReLU and pooling decisions, each by a whole term. That moves a
/// gradient by some multiple of √d, and a single probe may well see no flip at all.
inline constexpr double kJumpMargin = 300;
/// A probe of ten bits or fewer flips many decisions itself, so its noise already holds most of the jump.
inline constexpr double kCoarseJumpMargin = 6;
/// Past this allowance the float64 noise is no longer rounding: the probe has broken a tie.
inline constexpr double kTie = 1e-3;
/// Once a probe moves some gradient by this share of itself, the backward pass is no longer near linear in the
/// rounding. Its errors then have a heavy tail, which no number of probes bounds.
inline constexpr double kChaos = 0.5;
/// A decision that rounding flipped on one side is flipped by about every second probe, so this many rarely all miss
/// it.
inline constexpr int kMostProbes = 24;
/// A running mean near zero still rounds as its terms do, so it counts as this share of their deviation at least.
inline constexpr double kLeastMean = 0.02;
/// No power of two, so that a loss scaled by it makes the backward pass round another way, and nothing else.
inline constexpr double kOddScale = 0.73;
/// The eps by which storing a result may move it: an update rounds a few times.
inline constexpr double kStorageMargin = 4;
/// A tensor that was rounded before it was widened is probed at 1 to 2 of its own eps, and may have been rounded a few
/// times on its way. The results are allowed this many times what that moves them.
inline constexpr double kEarlyRoundingMargin = 10;

inline double jitter(Precision arithmetic) {
  return eps(arithmetic) * (arithmetic <= Precision::Float32 ? kJitter : kCoarseJitter);
}

/// Whether tensors of this kind are allowed what a probe measures on them.
constexpr bool is_measured(Kind kind) {
  return (kind >= Kind::Output && kind <= Kind::GradientNorm) || kind == Kind::Buffer || kind == Kind::Evaluation;
}

/// What is known about the rounding of one computed tensor.
struct Rounding {
  Precision precision;
  double noise;        ///< the relative change under the probe
  double forward_gap;  ///< the relative error of the outputs, up to their noise; zero if they are bit-equal
};

/// The relative error allowed to an output, loss, gradient or buffer; nothing if it is too noisy to judge.
inline std::optional<double> computed(Kind kind, const Rounding& rounding) {
  if (!std::isfinite(rounding.noise)) return std::nullopt;
  const double unit = eps(rounding.precision);
  const bool gradient = kind == Kind::Gradient || kind == Kind::GradientNorm;
  if (rounding.precision == Precision::Float64) {
    if (const double allowed = kMargin * std::max(rounding.noise, unit); allowed <= kTie) return allowed;
    // Equal forward passes broke their ties alike.
    return gradient && rounding.forward_gap == 0 ? std::optional(kTie) : std::nullopt;
  }
  const bool float32 = rounding.precision == Precision::Float32;
  const double smooth = std::max((float32 ? kFloat32Margin : kCoarseMargin) * rounding.noise, std::sqrt(unit));
  if (gradient) return std::max(smooth, (float32 ? kJumpMargin : kCoarseJumpMargin) * std::sqrt(rounding.forward_gap));
  // Other buffers than running averages can follow from a decision too, such as when an iteration stops.
  return kind == Kind::Buffer ? std::max(smooth, kJumpMargin * std::sqrt(eps(Precision::Float32))) : smooth;
}

/// The shares of a stored value, and of its increment, by which two results of one update may differ.
inline double of_value(Precision storage) { return kStorageMargin * eps(storage); }
inline double of_increment(Precision storage) {
  return (storage <= Precision::Float32 ? kMargin : kCoarseMargin) * eps(storage);
}

/// The steps that a moving average with this decay remembers.
inline double memory_of(double decay) { return decay < 1 ? 1 / (1 - decay) : 1; }

/// The share of its increment by which such an average moves if 1 − decay, or 1 − decayᵗ, is formed in float32. A
/// decay near 1 is rounded by a quarter of an eps, and its power by a few times that.
inline double of_decay(double memory) { return memory * eps(Precision::Float32); }

/// The distance allowed between two results of one update: same state, same gradient. `increment` is measured from
/// the state before. `memory` is that of the slowest moving average in the update.
inline double update(Precision storage, const Gap& increment, double memory = 1) {
  const double share = std::max(of_increment(storage), storage == Precision::Float64 ? 0 : of_decay(memory));
  return (of_value(storage) * std::sqrt(increment.origin_squares)) + (share * increment.reference());
}

/// An optimizer's state in 8 bits, with a scale for each block, is stored to within 1 to 3%.
inline constexpr double kQuantisedState = 0.05;

/// The relative error allowed to a learning rate, which no optimizer holds in fewer than 32 bits.
inline double rate(Precision storage) { return of_value(std::min(storage, Precision::Float32)); }

/// The relative error allowed between initial states, of which a part may be computed from the first batch.
inline double initial(Precision storage) { return of_increment(storage); }

// The drift rules. Without a probe, `noise` is eps and the drift that went into the step, and `feed` is the relative
// error of whatever a tensor is computed from.
namespace drift {

/// So small an error flips no decision.
inline constexpr double kSmooth = 1e-11;
/// Between agreement and this many times the noise lies all that a deep network has been seen to make of it.
inline constexpr double kProofMargin = 1e5;
/// What flipped decisions usually do to a float32 gradient, in roots of the forward error. kJumpMargin bounds the
/// worst.
inline constexpr double kUsualJump = 30;
/// Rounding can look like a factor, up to this many times the error that feeds the tensor.
inline constexpr double kFactorMargin = 30;
/// Fewer elements than this fit one factor by chance.
inline constexpr std::size_t kFewestToFit = 3;
/// A gradient this many times smaller than a typical one is mere rounding, and says nothing of a factor.
inline constexpr double kNegligibleGradient = 1000;
/// With ten bits or fewer no factor fits, but the whole gradient keeps its norm to within this ratio.
inline constexpr double kLengthRatio = 1.5;
/// With so few samples, one unit of a batch norm can make up most of a gradient, and its rounding looks like a factor.
inline constexpr std::int64_t kFewSamples = 4;
/// A schedule that works from its last learning rate piles up rounding.
inline constexpr double kRateFloor = 1e-12;
/// An element's update may be off by this many times the relative errors of its gradient and optimizer state.
inline constexpr double kFeedMargin = 4;
/// A whole tensor of optimizer state may be off by this many times the relative error of the whole gradient.
inline constexpr double kOptimizerStateMargin = 30;
/// Buffers and optimizer state carry their own drift on, and a square in their update can double it.
inline constexpr double kInheritedMargin = 2;
/// A loss, a moment and Adam's update cannot jump, so this many times their allowance exceeds the bound.
inline constexpr double kSmoothProof = 10;
/// An EMA is linear besides, so it needs less.
inline constexpr double kEmaProof = 4;
/// There is no pass if the rounding of the parameters hides more than this share of their updates.
inline constexpr double kMostHidden = 0.1;

/// Within this relative error, two tensors agree. Even without drift, a sum in another order can lose a third of the
/// digits.
inline double agreement(Precision precision, double noise) {
  const double unit = eps(precision);
  return std::min(std::max(kMargin * noise, std::cbrt(unit * unit)), std::max(kTie, 8 * unit));
}

/// Past this one, tensors that follow smoothly from their sources diverge.
inline double proof(Precision precision, double noise) {
  return std::max(std::sqrt(eps(precision)), kProofMargin * noise);
}

/// The same for gradients and updates, which can jump. With bit-equal sources, only the last phase's rounding is left.
inline double jump_proof(Precision precision, double feed) {
  if (feed == 0) return std::max(std::sqrt(eps(precision)), kMargin * eps(precision));
  feed = std::max(feed, eps(precision));
  return feed <= kSmooth ? proof(precision, feed) : kJumpMargin * std::sqrt(feed);
}

/// Up to this error a gradient has usually jumped, where only rounding separates the forward passes. It stays below the
/// resolution at which there is no pass.
inline double usual_jump(Precision precision, double feed) {
  if (precision == Precision::Float64) return 0;
  const double margin = precision == Precision::Float32 ? kUsualJump : kCoarseJumpMargin;
  return std::min(margin * std::sqrt(std::max(feed, eps(precision))), 0.9 * kCoarsestResolution);
}

/// A mean near zero still rounds as its terms do. It is allowed this share of their running deviation.
inline double of_deviation(Precision precision) {
  return eps(precision) * (precision <= Precision::Float32 ? 4 : 0.25);
}

/// One factor that fits is a divergence, if it is at least so far from 1.
inline double least_scale(Precision precision, double feed) {
  return std::max(std::sqrt(eps(precision)), (precision <= Precision::Float32 ? kFactorMargin : kCoarseMargin) * feed);
}

}  // namespace drift

// Layer by layer. `own` is the error of the reference in the candidate's format, against a wider one.
namespace layers {

/// The step of rounding that the other margins count in. One correct float32 kernel has been seen to err 19 times as
/// much as another, and there is room to spare. TF32 is cut off by some kernels and rounded by others.
constexpr double unit(Precision format) {
  if (format <= Precision::Float32) return 256 * eps(format);
  return format == Precision::Tf32 ? 2 * eps(format) : eps(format);
}

/// The units allowed whatever the reference's own error, since the candidate may round where the reference does not.
/// One rounding gives 0.21, so this is enough for fifty in a row.
inline constexpr double kFloor = 1.5;
/// Fewer elements than this give no steady measure of the error, so such tensors share it with those of their size.
inline constexpr std::size_t kFewElements = 32;

/// The partial sums of the whole gradient are taken to be at most so many times as long as their total.
inline constexpr double kMostCancelled = 2;

/// The times that the candidate may err as much as the reference. If that was measured on very few elements, it may
/// have been small by chance, and the margin keeps that chance near 1e-5.
inline double margin(Precision format, double elements) {
  return std::max(format <= Precision::Float32 ? 16.0 : 4.0, std::pow(10, 5 / elements));
}

/// The same for a product in FP8. That rounds each operand once, so correct code differs far less. All its rows share
/// the rounding of the weight, so only its columns count as independent.
inline double margin_of_fp8(double columns) { return std::max(2.0, std::pow(10, 5 / columns)); }
/// FP8 has reached a tensor if it makes the own error so many times larger.
inline constexpr double kFp8Shows = 2;
/// The share by which its result may lean, given the own error. Elements that are nearly equal round the same way.
inline double bias_of_fp8(double own, double columns) { return std::max(0.015, 4 * own / std::sqrt(columns)); }
/// A follower that doubts the cuts must still take over those of FP8.
inline constexpr double kReachOfFp8 = 0.25;
/// Two operands of e5m2 give 7.5%, and so a resolution of three times that. Anything past this is coarse.
inline constexpr double kCoarseForFp8 = 0.3;

/// The units by which all elements may lean one way. A constant that is rounded to the format stays below a half,
/// and the next number up is at least that far.
inline constexpr double kBias = 0.49;
/// The standard errors past which a bias is no chance.
inline constexpr double kStandardErrors = 6;
/// The units by which a whole row leans when each side rounds two of its factors, such as a softmax's denominator.
inline constexpr double kRowFactor = 0.42;
/// The same number of standard errors, when they are estimated from so many rows; after Student's t.
inline double standard_errors(double rows) { return kStandardErrors * (1 + std::pow(kStandardErrors / rows, 2)); }

/// A decision that rounding flipped spoils one sample or token. So many of the rows may be left out for that.
inline constexpr double kFlippedRows = 0.1;
/// The other rows must then have at most this share of the relative error, or it was spread over them too.
inline constexpr double kLeftByFlips = 0.5;
/// Flips in the reference itself must not excuse the other rows, so so many of each side's worst are left out for that.
inline constexpr double kWorstRows = 0.25;
/// A tensor that needs this in so many steps has a defect there, if most of the rows were the same.
inline constexpr int kMostFlips = 3;
/// A float32 tensor below this size hardly ever has a flip, so there the rows need not be the same.
inline constexpr std::size_t kRarelyFlips = 100'000;
/// After so many cuts in a row that the two sides do not share, if they belong to several parameters, a flipped
/// decision has spread to every row.
inline constexpr int kFar = 4;

/// A follower that doubts the cuts takes over only those within this share of its own.
constexpr double reach(Precision format) { return format <= Precision::Float32 ? 1e-3 : 4 * unit(format); }
/// A cut holds another quantity only if doubting it mends a tensor, with at most so many that agree in between.
inline constexpr int kMendsWithin = 8;
/// A value that is off by this much, has no gradient and changes no result when it is doubted, is never used.
inline constexpr double kUnusedError = 0.3;
/// Errors in the samples' losses have cancelled, if their sum has at most this share of them.
inline constexpr double kLeftInTheSum = 0.25;
/// A fused projection holds several tensors side by side, which may be of very different sizes. So many blocks keep
/// halves, thirds and quarters apart.
inline constexpr std::size_t kBlocks = 12;
/// A block with fewer elements gives no steady measure of its own.
inline constexpr std::size_t kFewestInBlock = 256;
/// The bias of a block scatters more than that of the whole, on top of a rounded constant's.
inline constexpr double kBiasOfBlock = 2 * kBias;
/// A block that is smaller than this share of an average one is judged against that share.
inline constexpr double kFaintestBlock = 1e-3;
/// A sum of few elements may round as each of its terms does, which the recorder estimates from 16 numbers. This
/// leaves room for an estimate that is half of the truth.
inline constexpr double kTerms = 2;

/// An update in 16 bits may be off by this many spacings of the stored numbers: two roundings, or a random one.
inline constexpr double kSpacings = 1;
/// If this much more of the whole update rounds away than in the reference, the candidate learns more slowly.
inline constexpr double kMostLost = 0.1;

}  // namespace layers

// One call, which is judged as a layer is.
namespace calls {

/// Kernels may rightly lose digits on values of another scale than their example's, but not half of them.
inline double gross(Precision format) { return std::sqrt(layers::unit(format)); }
/// The largest of many errors scatters more than their norm, so it gets this many times the margin.
inline constexpr double kWorstElement = 2;
/// An element may round as one of so many times the root mean square does, since its terms may be that large.
inline constexpr double kLargeElement = 4;
/// The units by which a gradient may be off that takes the exponential of a rounded output of 8, as log_softmax's does.
inline constexpr double kFromTheOutput = 4;
/// A flip that the reference lacks comes back on so many other values with a chance of 0.1% at most.
inline constexpr int kRedraws = 4;

}  // namespace calls

// The cheap checks of a long run, whose sides drift apart between the steps that are judged in full.
namespace pulses {

/// Inputs are other ones once they are so many times further apart than at any step before.
inline constexpr double kOtherInputs = 100;
/// Inputs that are computed in float32 may be so far apart at any step.
inline constexpr double kSameInputs = 1e-5;
/// A schedule in float32 may pile up a rounding at each step, but no more than this share of its rate.
inline constexpr double kMostPiledUp = 1e-3;
/// A rate near zero rounds as the larger ones before it did, so it counts as this share of the largest at least.
inline constexpr double kLeastRate = 1e-3;
/// A loop may go back in its stream for a step or two, as to shuffle again when it resumes.
inline constexpr std::int64_t kRepeatsInARow = 3;

// What follows decides nothing. It chooses further steps for the full checks.

/// A loss, a gradient or a stride has jumped if the sides are so many times further apart than they have lately been.
inline constexpr double kJump = 10;
/// Flipped decisions move them so far in float32.
inline constexpr double kLeastGap = 1e-3;
/// The steps that count as lately.
inline constexpr std::int64_t kLately = 50;
/// The losses have parted once their means over those steps differ by this share of the largest mean so far.
inline constexpr double kParted = 0.1;

/// Two runs of the reference that take one step from one state differ by more than this only if it carries more.
inline constexpr double kCarried = 1e-4;

}  // namespace pulses

/// A watched run may end this many times as far from two unwatched ones as those do from each other.
inline constexpr double kUnwatchedMargin = 10;

// The diagnosis.

/// The share of an error that may remain after scaling; a cosine near 1 alone would accept any small difference.
inline constexpr double kResidualShare = 0.03;
/// The share of an error that cancellation leaves in the sums from which clipping's factor is taken out.
inline constexpr double kCancellation = 1e-6;
/// Clipping takes a factor out of the gradients, all but what its guard against zero leaves, which is less than this.
inline constexpr double kLeftByClipping = 0.01;

// The audit of kernels.

/// It finds a result's sensitivity from inputs that are moved by up to this share.
inline constexpr double kKernelJitter = 0x1p-23;
/// The eps allowed to a float32 kernel besides its sums, for functions that are approximated.
inline constexpr double kFloat32Kernel = 32;

/// The error allowed to a kernel that adds so many terms for each element, in eps of the result's size and sensitivity.
inline double kernel(Precision format, double terms) {
  // Kernels of ten bits or fewer mostly add up in float32, and round once.
  return format == Precision::Float32 ? kFloat32Kernel + std::sqrt(terms) : 1 + (std::log2(terms) / 2);
}

/// What a norm is allowed besides. Its terms have one sign, so a long running sum absorbs the small ones, and the
/// errors do not cancel.
inline double absorbed(Precision format, double terms) {
  // LibTorch keeps eight running sums in float32. Each addition loses at most half an eps, and the root halves that.
  return terms / 8 / 2 / 2 * eps(Precision::Float32) / eps(format);
}

// Free runs over paired seeds. The last three are shares of the progress that the reference makes.
namespace learning {

/// Ten seeds that all lag have a chance of 0.001, so the default number can just reach this.
inline constexpr double kSignificance = 0.002;
/// Fewer give no usable standard error.
inline constexpr std::size_t kFewestSeeds = 5;
/// A fall of the loss within this many times its scatter may come from the batches alone.
inline constexpr double kScatterMargin = 3;
inline constexpr double kStall = 0.25;       ///< a run with less has stalled
inline constexpr double kNegligible = 0.02;  ///< a smaller lag is no finding, however steady
inline constexpr double kSame = 0.1;         ///< the lag must be below this, by two standard errors

}  // namespace learning

}  // namespace lockstep::tolerance
