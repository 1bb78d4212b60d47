// The layers' rules with a whole call as the layer, and the further trials that settle a suspicion.
#pragma once

#include "harness/core/calls/caller.hpp"
#include "harness/core/judge/layer_judge.hpp"

namespace lockstep {

struct CallRows {
  LayerRows rows;
  std::vector<Unjudged> omissions;

  [[nodiscard]] bool diverge() const { return std::ranges::any_of(rows, &LayerRow::diverges); }
};

class CallRules {
 public:
  CallRules(const Caller& caller, std::vector<UserTolerance> tolerances)
      : caller_(&caller), tolerances_(std::move(tolerances)) {}

  /// It may ask for other trials, after which the tensors of this one are gone.
  [[nodiscard]] CallRows of_whole(const CallInput& input, const CallTrial& trial) const;
  /// Likewise, for a trial with cuts.
  [[nodiscard]] LayerRows of_layers(const CallInput& input, const CallTrial& trial) const;

 private:
  [[nodiscard]] LayerRows rows_of(const CallInput& input, const CallTrial& trial) const;

  const Caller* caller_;
  std::vector<UserTolerance> tolerances_;
};

}  // namespace lockstep
