#pragma once

#include <optional>

#include "harness/core/history/change_points.hpp"
#include "harness/core/history/history.hpp"

namespace lockstep {

/// A slowdown is news for so many runs of its series.
inline constexpr std::size_t kRecentRuns = 14;

struct Change {
  std::size_t run = 0;  ///< the first at the new speed
  double ratio = 1;     ///< new over old
  std::string accepted;
  bool alarms = false;  ///< it is a slowdown, recent and not accepted
};

/// What a series shows.
struct Trend {
  Series series;
  std::vector<Level> levels;
  std::vector<Change> changes;
  std::optional<double> suspect;  ///< the last run over its level, if it is too slow to be noise

  [[nodiscard]] bool alarms() const;
};

std::vector<Trend> find_trends(History history);

}  // namespace lockstep
