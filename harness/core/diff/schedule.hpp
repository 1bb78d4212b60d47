// Which steps of a long run get the full checks.
#pragma once

#include <set>
#include <vector>

#include "harness/core/trace/pulses.hpp"

namespace lockstep {

/// Steps in a row that are recorded.
struct Window {
  std::int64_t start = 0;
  std::int64_t end = 0;

  bool operator==(const Window&) const = default;
};

using StepSet = std::set<std::int64_t>;

/// The last of so many steps, and a few at growing intervals before it. Those before `first` are judged already.
StepSet scheduled_steps(std::int64_t first, std::int64_t steps);

/// The steps from `first` on that are of a kind which none before them was, as far as they are few.
struct NewKinds {
  StepSet chosen;
  StepSet left;
};
NewKinds new_kinds_in(const Pulses& pulses, std::int64_t first);

/// A window of `length` around each step, between step 1 and `end`. Those that touch become one. None begins after a
/// step that has ended late, so there may be none that will do.
std::optional<std::vector<Window>> windows_around(const StepSet& steps, std::int64_t length, std::int64_t end,
                                                  const std::vector<bool>& ends_late);

StepSet steps_in(const std::vector<Window>& windows);

}  // namespace lockstep
