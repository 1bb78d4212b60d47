// A reference that runs the candidate's own code in the candidate's format has any bug of that format too, and its
// error would then excuse the candidate's. A run in a wider dtype that only rounds each result has no such bug.
#pragma once

#include "harness/core/judge/layer_judge.hpp"

namespace lockstep {

/// Whether the reference's own error is anywhere more than one layer's rounding usually leaves.
bool has_large_own_errors(const LayerRows& rows, Precision format);

/// There, the rows are held to `emulated`, in which the reference's own error is that of such a run.
void distrust_own_errors(LayerRows& rows, const LayerRows& emulated, const std::set<std::string>& computed,
                         Precision format);

/// The gradient of any other comes straight from a kernel of PyTorch's, whose own error is no bug of the script's.
std::set<std::string> parameters_computed_with(const Record& truth);

}  // namespace lockstep
