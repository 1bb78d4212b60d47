#pragma once

#include <set>

#include "harness/core/rules/layer_tensors.hpp"

namespace lockstep {

/// What became of the buffers in a step whose layers were given the same inputs.
struct LayerBuffers {
  std::optional<Finding> finding;  ///< for the first that is wrong
  std::set<std::string> judged;
  std::set<std::string> open;  ///< far off, but too small for the reference's own error to prove that
};

/// Holds the change of each buffer to the truth's, so that a float32 buffer is not excused a share of its whole value
/// because the passes have 16 bits.
LayerBuffers judge_buffers(const Record& before, const LayerStep& step, Precision format);

}  // namespace lockstep
