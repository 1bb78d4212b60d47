#pragma once

#include "harness/core/engine/context.hpp"

namespace lockstep {

/// The two runs in which the reference follows the candidate's cuts.
struct LayerRuns {
  Run truth;
  Run own;
};

/// Nothing for a candidate in float64, since there is no wider format.
std::optional<LayerRuns> layer_runs(const Formats& candidate, Precision reference);

/// Judges each stretch between two cuts alone, on the candidate's inputs. `format` is the coarsest that the candidate
/// has been seen to compute in.
Judgement check_layers(CheckContext& context, const LayerRuns& runs, Precision format);

}  // namespace lockstep
