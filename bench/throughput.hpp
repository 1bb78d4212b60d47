#pragma once

#include <functional>
#include <vector>

#include "harness/core/engine/source.hpp"
#include "harness/torch/run/case.hpp"

namespace lockstep {

/// Enough for a median with its quartiles.
inline constexpr int kRepetitions = 9;

/// Times cases of one scenario on one device and their reference, with production settings, in repetitions that Google
/// Benchmark interleaves at random. Returns one speed for each case.
std::vector<Speed> measure_throughput(const std::vector<const Case*>& cases, const Progress& progress);

/// Times one repetition, and gives its samples a second.
using Repetition = std::function<double()>;

/// Warms one case up, and lets `use` time it as often as it likes.
void time_alone(const Case& chosen, const std::function<void(const Repetition&)>& use);

/// Throws UsageError if the case is on a simulated GPU.
void refuse_simulated(const Case& chosen);

}  // namespace lockstep
