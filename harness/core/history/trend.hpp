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
  bool alarms = false;                   ///< it is a slowdown, recent and not accepted
  std::optional<std::size_t> drifts_to;  ///< the last run of a steady decline
  std::optional<std::size_t> recovers;   ///< the first run that is back at the old speed
};

/// A series that began lately, beside older ones, or that no longer gets runs while others do.
enum class Age : std::uint8_t { Running, New, Stopped };

/// A stopped series that a new one may continue under another name or machine.
struct Predecessor {
  std::string name;
  std::string machine;
  double ratio = 1;  ///< the new one's speed over its last
};

/// What a series shows.
struct Trend {
  Series series;
  std::vector<Level> levels;
  std::vector<Change> changes;
  std::optional<double> suspect;  ///< the last run over its level, if it is too slow to be noise
  Age age = Age::Running;
  std::optional<Predecessor> predecessor;

  [[nodiscard]] bool alarms() const;
};

std::vector<Trend> find_trends(History history);

}  // namespace lockstep
