#include "harness/core/judge/advice.hpp"

#include <algorithm>

namespace lockstep {
namespace {

std::string for_missing_gradients(const Comparisons& rows, Surroundings surroundings) {
  const auto arrives = [](const Comparison& row) {
    return row.kind == Kind::Gradient && row.gap.candidate_squares > 0;
  };
  if (std::ranges::none_of(rows, arrives)) {
    return "The forward pass uses copies of the tensors that the optimizer holds, and the copies take the gradient. "
           "Stacking (stack_module_state) and cloning both make new leaves: stack once, give the stack to the "
           "optimizer "
           "and write it back to the modules, or add the copies' gradients to the originals.";
  }
  std::string advice =
      "The other parameters do get one, so look inside these layers for a detached or cached copy of a weight.";
  if (surroundings.autocast) {
    advice +=
        " Autocast caches its casts of the weights, so a layer that it first runs under no_grad gets no gradient "
        "later in the same region. Leave the region in between, or pass cache_enabled=False.";
  }
  if (!surroundings.one_replica) {
    advice +=
        " Code that finds weights through parameters() during the forward pass finds none in a DataParallel replica. "
        "Hand the layer's own tensors to a custom backward pass, or use DistributedDataParallel.";
  }
  return advice;
}

}  // namespace

std::string advice_for(Cause cause, const Comparisons& rows, Surroundings surroundings) {
  if (cause == Cause::MissingGradient) return for_missing_gradients(rows, surroundings);
  const auto in_reference_only = [](const Comparison& row) {
    return row.standing != Standing::NonFinite || row.gap.non_finite_in_candidate == 0;
  };
  if (cause == Cause::NonFinite && std::ranges::all_of(rows, in_reference_only)) {
    return "The candidate is finite, so start with the reference: look for an overflow or a division by zero that the "
           "candidate avoids.";
  }
  const auto counted_again = [](const Comparison& row) {
    return row.key.ends_with("num_batches_tracked") && row.gap.candidate() > row.gap.reference();
  };
  const auto is_wrong_pass = [](const Comparison& row) { return row.kind < Kind::Parameter && row.diverges(); };
  if (cause == Cause::BatchStatistics && std::ranges::any_of(rows, counted_again) &&
      std::ranges::none_of(rows, is_wrong_pass)) {
    return "The candidate runs this layer again in training mode, as activation checkpointing does to recompute it, "
           "and "
           "so updates its statistics twice. Keep it out of the checkpoint, or put its buffers back afterwards.";
  }
  if (cause == Cause::BatchStatistics && surroundings.one_replica) {
    return "Normalisation sees other samples, or its running averages move another way. Look for micro-batches, a "
           "recomputation that updates them twice, and a layer in the wrong one of training and evaluation mode.";
  }
  if (cause == Cause::RandomStream && surroundings.one_replica) {
    return "Draw afresh for every step and micro-batch, and restore the generator for a recomputation or after a "
           "resume.";
  }
  if (cause == Cause::InputsDiffer && surroundings.one_replica) {
    return "Check the sampler and the data's seed. A resumed run must go on from the same epoch and position.";
  }
  return std::string(advice_for(cause));
}

}  // namespace lockstep
