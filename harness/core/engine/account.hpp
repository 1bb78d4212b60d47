// The one account of what a comparison did not judge, and what that means for its verdict.
#pragma once

#include <set>

#include "harness/core/report/result.hpp"

namespace lockstep {

/// Lists what a result's checks left out, less what another of them made up for.
void open_account(CaseResult& result);

/// What a user asks of a pass.
struct Demands {
  std::optional<double> max_resolution;
  /// With it, each entry of another kind that could hide a bug makes a pass inconclusive. Without it, only a tensor
  /// past a `max_resolution` that was given does.
  std::optional<std::set<Omission>> allowed;
};

/// Splits the tensors at the limit of the resolution, and withdraws a pass that falls short. It may be called again.
void close_account(const Demands& demands, CaseResult& result);

}  // namespace lockstep
