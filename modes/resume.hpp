#pragma once

#include <cstdint>

#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// The `resume` mode: the training is saved to a file, wiped, and loaded again.
struct Resume {
  /// The first step after it: in the middle of the second epoch.
  static constexpr std::int64_t kStep = DataLoader::kStepsPerEpoch + 1;

  /// Everything that goes into the file: the state under its trace keys, and the loop's counters under position/.
  Stage<Tensors()> collect;
  Stage<void(const Tensors& saved)> restore;
};

}  // namespace lockstep
