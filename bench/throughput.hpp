#pragma once

#include <vector>

#include "harness/run/case.hpp"
#include "harness/run/trial.hpp"

namespace lockstep {

/// Times cases of one scenario on one device and their reference, with production settings, in repetitions that Google
/// Benchmark interleaves at random. Returns one speed for each case.
std::vector<Speed> measure_throughput(const std::vector<const Case*>& cases, const Progress& progress);

/// The median of a few repetitions of one case alone, in samples a second.
double measure_rate(const Case& chosen);

}  // namespace lockstep
