#include "harness/core/calls/call_advice.hpp"

#include "harness/core/judge/margins.hpp"

namespace lockstep {
namespace {

std::string for_an_example(const Finding& finding, Precision format) {
  if (finding.cause == Cause::NonFinite)
    return "Look for an overflow, a division by zero, and memory that is read before it is written.";
  if (finding.tensor.starts_with("grad/")) {
    return "The outputs agree, so look at the backward pass. The gradient that it got is random, as in a training, and "
           "not all ones.";
  }
  if (finding.error > 0 && finding.error < 4 * eps(Precision::BFloat16) && format < Precision::BFloat16) {
    return "That may be rounding to a narrower format. If the candidate is meant to compute in one, name it, as in "
           "precision=\"tf32\" or \"bfloat16\".";
  }
  return format > Precision::Float32 && finding.error < tolerance::kCoarse
             ? "Look for a sum or an intermediate result that is kept in 16 bits, or for another constant."
             : "Look at the formula and, if only some elements are wrong, at the indices and masks that lead to the "
               "worst.";
}

std::string for_a_derived(CallInput::Kind kind) {
  switch (kind) {
    case CallInput::Kind::Strides:
      return "The example agrees as you gave it. Pass the strides to the kernel, or make its arguments and the "
             "incoming "
             "gradient contiguous.";
    case CallInput::Kind::Size:
      return "The example agrees at its own size. Look at the last, partial block: its mask, and the count of blocks.";
    case CallInput::Kind::Larger:
      return "The example agrees at its own scale. Look for an overflow, such as an exponential without the maximum "
             "subtracted, or for a clamp.";
    case CallInput::Kind::Smaller:
      return "The example agrees at its own scale. Look for another epsilon, or for an underflow.";
    case CallInput::Kind::Weights:
      return "The example agrees with its own weights. Look for a weight that is left out, which ones and zeros hide, "
             "or for a copy of one that is not renewed after an update.";
    case CallInput::Kind::Overlap:
      return "A call by itself agrees. Look for what the backward pass reads from elsewhere than its context, and for "
             "a gradient that is assigned and not added.";
    case CallInput::Kind::Timed:
      return "The earlier calls agree. Look for a result that is kept from call to call, or for work that goes on "
             "after "
             "the call has returned.";
    default:
      return "The first call agrees. Look for a result or a buffer that is kept from one call to the next.";
  }
}

}  // namespace

void advise(Finding& finding, const CallInput& input, Precision format, bool keeps_its_own) {
  const bool has_own = finding.location || (keeps_its_own && !finding.advice.empty());
  if (input.kind != CallInput::Kind::Given) {
    finding.advice = (has_own ? finding.advice + " " : "") + for_a_derived(input.kind);
  } else if (!has_own) {
    finding.advice = for_an_example(finding, format);
  }
}

}  // namespace lockstep
