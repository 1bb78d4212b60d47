#include "harness/core/diff/schedule.hpp"

#include <algorithm>

namespace lockstep {
namespace {

/// These bound the disk that a run needs, however long it is.
constexpr std::size_t kMostScheduled = 4;
constexpr std::size_t kMostNewKinds = 4;
constexpr std::size_t kMostOfOneAspect = 2;
constexpr std::int64_t kLongestWindow = 16;
/// An aspect with so many values in the first steps varies as a matter of course, as the length of a text does.
constexpr std::size_t kVaries = 3;

}  // namespace

StepSet scheduled_steps(std::int64_t first, std::int64_t steps) {
  StepSet chosen;
  if (steps > first) chosen.insert(steps - 1);
  for (steps /= 2; steps > 2 * first && chosen.size() < kMostScheduled; steps /= 2) chosen.insert(steps - 1);
  return chosen;
}

NewKinds new_kinds_in(const Pulses& pulses, std::int64_t first) {
  // With their places among the new ones of their aspects, so that each aspect is heard before any is heard twice.
  std::set<std::pair<std::size_t, std::int64_t>> found;
  first = std::min(first, pulses.steps());
  for (const auto& [aspect, kinds] : pulses.kinds) {
    std::set<std::uint32_t> seen(kinds.begin(), kinds.begin() + first);
    const std::size_t at_first = seen.size();
    for (std::int64_t step = first; at_first < kVaries && step < pulses.steps(); ++step) {
      if (seen.insert(kinds[step]).second) found.emplace(seen.size() - at_first, step);
    }
  }
  NewKinds kinds;
  for (const auto& [place, step] : found) {
    if (kinds.chosen.contains(step)) continue;
    (place <= kMostOfOneAspect && kinds.chosen.size() < kMostNewKinds ? kinds.chosen : kinds.left).insert(step);
  }
  return kinds;
}

std::optional<std::vector<Window>> windows_around(const StepSet& steps, std::int64_t length, std::int64_t end,
                                                  const std::vector<bool>& ends_late) {
  std::vector<Window> windows;
  for (const std::int64_t step : steps) {
    if (step >= end) break;
    const std::int64_t stop = std::min(end, step + 1 + (length / 2));
    std::int64_t start = std::max<std::int64_t>(1, stop - length);
    for (; start <= std::ssize(ends_late) && ends_late[start - 1]; --start) {
      if (start == 1 || stop - start == kLongestWindow) return std::nullopt;
    }
    if (windows.empty() || windows.back().end < start) windows.push_back({.start = start});
    windows.back().end = stop;
  }
  return windows;
}

StepSet steps_in(const std::vector<Window>& windows) {
  StepSet steps;
  for (const Window& window : windows) {
    for (std::int64_t step = window.start; step < window.end; ++step) steps.insert(step);
  }
  return steps;
}

}  // namespace lockstep
