#pragma once

// Every tolerance of the live checks. docs/method.md gives the measurements behind the margins.

#include <optional>

#include "harness/judge/gap.hpp"
#include "harness/trace/key.hpp"
#include "harness/trace/precision.hpp"

namespace lockstep::tolerance {

/// A probe moves each parameter and input by up to this share of it.
double jitter(Precision arithmetic);

/// With more of the gradient tensors unjudged than this, there is no pass.
inline constexpr double kMostUnjudged = 0.05;

/// A check that would miss an error as large as the gradient gives no pass.
inline constexpr double kCoarsestResolution = 1;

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

/// The distance allowed between two results of one update: same state, same gradient. `increment` is measured from
/// the state before.
double update(Precision storage, const Gap& increment);

/// The relative gap allowed to a learning rate.
double rate(Precision storage);

/// The relative gap allowed between initial states, of which a part may be computed from the first batch.
double initial(Precision storage);

/// The audit finds a result's sensitivity from inputs that are moved by up to this share.
inline constexpr double kKernelJitter = 0x1p-23;

/// The error allowed to a kernel that adds so many terms for each element, in eps of the result's size and sensitivity.
double kernel(Precision format, double terms);

}  // namespace lockstep::tolerance
