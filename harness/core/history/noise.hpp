// A runner's noise lasts: a slow night makes the next one slow too, and some runners have two speeds. Either looks
// like a change to a method that takes the nights for independent.
#pragma once

#include "harness/core/history/change_points.hpp"

namespace lockstep {

/// A short series cannot show how quiet it is. It is taken to have had this many more runs, with this noise.
inline constexpr double kPriorRuns = 4;
inline constexpr double kPriorNoise = 0.02;
inline constexpr double kPriorSquares = kPriorRuns * kPriorNoise * kPriorNoise;

/// Merges the levels that lasting noise explains. Their rates are logarithms, and `noise` is that from run to run.
void merge_noise(Levels& found, std::span<const double> logs, double noise);

}  // namespace lockstep
