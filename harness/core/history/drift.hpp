#pragma once

#include <optional>

#include "harness/core/history/change_points.hpp"

namespace lockstep {

/// A steady decline, which no single commit explains.
struct Drift {
  std::size_t begin = 0;  ///< the first run that is slower
  double ratio = 1;       ///< the speed at its end over that before it
};

/// The drift that lasts until the run before `end`, if the runs from `begin` on show one.
std::optional<Drift> find_drift(std::span<const double> rates, const Levels& found, std::size_t begin, std::size_t end);

}  // namespace lockstep
