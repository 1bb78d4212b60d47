#pragma once

// Every tolerance. docs/method.md gives the measurements behind the margins.

#include <optional>

#include "harness/core/judge/gap.hpp"
#include "harness/core/trace/key.hpp"
#include "harness/core/trace/precision.hpp"

namespace lockstep::tolerance {

/// A probe moves each parameter and input by up to this share of it.
double jitter(Precision arithmetic);

/// With more of the gradient tensors unjudged than this, there is no pass.
inline constexpr double kMostUnjudged = 0.05;

/// A check that would miss an error as large as the gradient gives no pass.
inline constexpr double kCoarsestResolution = 1;

/// Once a probe moves some gradient by this share of itself, the backward pass is no longer near linear in the
/// rounding. Its errors then have a heavy tail, which no number of probes bounds.
inline constexpr double kChaos = 0.5;

/// Whether tensors of this kind are allowed what a probe measures on them.
constexpr bool is_measured(Kind kind) {
  return (kind >= Kind::Output && kind <= Kind::GradientNorm) || kind == Kind::Buffer || kind == Kind::Evaluation;
}

/// What is known about the rounding of one computed tensor.
struct Rounding {
  Precision precision;
  double noise;        ///< the relative change under the probe
  double forward_gap;  ///< the relative gap between the two sides' outputs; zero if they are bit-equal
};

/// The relative gap allowed to an output, loss, gradient or buffer; nothing if it is too noisy to judge.
std::optional<double> computed(Kind kind, const Rounding& rounding);

/// The eps by which storing a result may move it.
inline constexpr double kStorageMargin = 4;

/// The shares of a stored value, and of its increment, by which two results of one update may differ.
double of_value(Precision storage);
double of_increment(Precision storage);

/// The steps that a moving average with this decay remembers.
inline double memory_of(double decay) { return decay < 1 ? 1 / (1 - decay) : 1; }

/// The share of its increment by which such an average moves if 1 − decay, or 1 − decayᵗ, is formed in float32. A
/// decay near 1 is rounded by a quarter of an eps, and its power by a few times that.
double of_decay(double memory);

/// The distance allowed between two results of one update: same state, same gradient. `increment` is measured from
/// the state before. `memory` is that of the slowest moving average in the update.
double update(Precision storage, const Gap& increment, double memory = 1);

/// The relative gap allowed to a learning rate.
double rate(Precision storage);

/// The relative gap allowed between initial states, of which a part may be computed from the first batch.
double initial(Precision storage);

/// Stored traces have no probe. Their `noise` is eps and the drift that went into the step, or the gap in whatever
/// feeds the tensor.
namespace stored {

/// Within this relative gap, two tensors agree.
double agreement(Precision precision, double noise);
/// Past this one, tensors that follow smoothly from their sources are proved different.
double proof(Precision precision, double noise);
/// The same for gradients and updates, which can jump. `feed` is the gap in their sources; zero if those are bit-equal.
double jump_proof(Precision precision, double feed);
/// Up to this gap a gradient has usually jumped, where nothing but rounding has parted the forward passes.
double usual_jump(Precision precision, double feed);
/// One factor that fits is proof, if it is at least so far from 1.
double least_scale(Precision precision, double feed);
/// With ten bits or fewer no factor fits, but the whole gradient keeps its length to within this ratio.
inline constexpr double kLengthRatio = 1.5;
/// With so few samples, one unit of a batch norm can make up most of a gradient, and its rounding looks like a factor.
inline constexpr std::int64_t kFewSamples = 4;
/// An element's update may be off by this many times the relative gaps of its gradient and slots.
inline constexpr double kFeedMargin = 4;
/// A whole slot may be off by this many times the relative gap of the whole gradient.
inline constexpr double kSlotMargin = 30;
/// An EMA is smooth, so this many times its allowance is proof.
inline constexpr double kEmaProof = 4;
/// There is no pass if the rounding of the parameters hides more than this share of their updates.
inline constexpr double kMostHidden = 0.1;

}  // namespace stored

/// The audit finds a result's sensitivity from inputs that are moved by up to this share.
inline constexpr double kKernelJitter = 0x1p-23;

/// The error allowed to a kernel that adds so many terms for each element, in eps of the result's size and sensitivity.
double kernel(Precision format, double terms);

/// What a norm is allowed besides. Its terms have one sign, so a long running sum absorbs the small ones, and the
/// errors do not cancel.
double absorbed(Precision format, double terms);

}  // namespace lockstep::tolerance
