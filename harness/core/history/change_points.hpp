#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace lockstep {

/// Consecutive runs at one speed.
struct Level {
  std::size_t begin = 0;
  std::size_t end = 0;
  double rate = 0;        ///< their geometric mean, without the outliers
  std::size_t doubt = 0;  ///< so many of its first runs could still have been a spell of the runner's other speed
};

struct Levels {
  std::vector<Level> levels;
  std::vector<bool> outliers;  ///< for each run
  bool ends_slow = false;      ///< the last run is an outlier below its level, or the first sign of a new one
};

/// Splits positive rates into levels, in time linear in their number. docs/speed.md gives the method.
Levels find_levels(std::span<const double> rates);

}  // namespace lockstep
