#pragma once

#include "harness/torch/train/cut_finder.hpp"

namespace lockstep {

/// The cuts of one step of a user's loop. A layer's calls are counted over the whole step.
class LoopCuts : public CutVisitor {
 public:
  /// Under trace keys.
  [[nodiscard]] virtual Tensors kept() const = 0;
};

std::shared_ptr<LoopCuts> leading_cuts();

/// They go on from the leader's tensors, and keep their own under the leader's keys. With a `reach` above zero, they
/// take over only what is within that share of their own.
std::shared_ptr<LoopCuts> following_cuts(const Tensors& leader, double reach);

}  // namespace lockstep
