#include "harness/core/judge/cause.hpp"

#include <array>

namespace lockstep {
namespace {

struct Description {
  std::string_view id;
  std::string_view advice;
};

// In the order of Cause.
constexpr std::array<Description, 18> kDescriptions = {{
    {"inputs-differ",
     "Check the sampler: every replica must slice the same shuffle, and a resumed run must go on from the same epoch "
     "and position."},
    {"initial-state-differs",
     "Initialise before stacking, wrapping or sharding the model, and from the whole first batch if the "
     "initialisation looks at data."},
    {"forward-differs",
     "Look for another formula, mask or argument, a layer that mixes samples or depends on the batch's size, a cached "
     "copy of a weight, a value that is computed in a narrower dtype, or a loss that is averaged over the wrong "
     "count."},
    {"batch-statistics",
     "Normalisation sees other samples, or its running averages are not kept. Synchronise the statistics over the "
     "whole batch, weighted by each shard's count, and copy updated buffers back from the replica."},
    {"random-stream",
     "Give each sample its own noise whichever replica holds it, draw afresh at every step, and restore the "
     "generator for a recomputation or after a resume."},
    {"missing-gradient",
     "The backward pass does not reach the tensors that the optimizer holds. Look for a forward pass that uses "
     "copies of them: stacked, cloned, detached or cached."},
    {"gradient-scale",
     "Look for a sum where a mean belongs, or the reverse: over replicas, members, micro-batches or a loss scale. "
     "Look also for clipping that one side lacks, or does before the backward pass. Adam hides such a factor, and "
     "plain SGD takes it as another learning rate."},
    {"gradient-differs",
     "Check how shards and micro-batches are weighted and added, when gradients are zeroed and clipped, and any "
     "custom backward pass. The first tensor named is the nearest to the loss."},
    {"learning-rate",
     "Compare the schedules' formulas and lengths. Each must advance once for each optimizer step, and its rate must "
     "reach the update."},
    {"no-update", "Check that the optimizer holds these parameters, and that its step is not skipped for them."},
    {"update-scale", "Check the learning rate that the update really uses, and any scale that it divides by."},
    {"update-differs", "Compare the optimizers' settings and formulas: weight decay, betas, epsilon, momentum."},
    {"stale-state",
     "Look for state that is updated on a copy, too often, too seldom or in too narrow a format, or that saving, "
     "evaluating or resuming does not put back."},
    {"replicas-differ",
     "Make sure that the forward pass goes through the distributed wrapper, so that gradients are reduced, and that "
     "all ranks start from the same state and take the same update."},
    {"kernel-error",
     "Run the operator alone on the saved inputs. Report it to the kernel's authors, and avoid it until it is fixed."},
    {"non-finite",
     "Look for an overflow in a narrow format, a division by an empty count, and a skipped step that still writes "
     "state."},
    {"not-repeatable",
     "Look for a generator that the seed does not reach, a reduction whose order depends on timing, and memory that "
     "is read before it is written."},
    {"unknown", "Start from the tensor named: everything before it agrees."},
}};

}  // namespace

std::string_view id_of(Cause cause) { return kDescriptions.at(static_cast<std::size_t>(cause)).id; }

std::string_view advice_for(Cause cause) { return kDescriptions.at(static_cast<std::size_t>(cause)).advice; }

}  // namespace lockstep
