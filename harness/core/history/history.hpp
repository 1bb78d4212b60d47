#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "harness/core/history/csv.hpp"

namespace lockstep {

inline constexpr int kHistoryVersion = 1;
inline constexpr std::uintmax_t kLargestHistory = 500'000'000;
inline constexpr std::size_t kMostRuns = 2'000'000;

/// One row of the history.
struct TimedRun {
  double time = 0;  ///< seconds since 1970
  double rate = 0;  ///< samples a second
  std::string commit;
  std::string libtorch;
  std::string driver;
  std::string accepted;  ///< the reason for a slowdown that begins here
  std::size_t line = 0;
  bool is_of_diff = false;  ///< which leaves the cell for the deterministic ratio empty
};

/// The runs of one name on one machine, in order of time.
struct Series {
  std::string name;
  std::string machine;
  std::vector<TimedRun> runs;
};

/// The text of a history from its header on.
struct Sheet {
  CsvReader rows;  ///< has read the header
  Cells header;    ///< as it is spelt

  /// Looks past a byte order mark and any title, under each usual delimiter. Throws std::runtime_error.
  static Sheet find_in(std::string_view text);
  /// Past the header's end if there is no such column.
  [[nodiscard]] std::size_t column(std::string_view name) const;
};

struct History {
  std::vector<Series> series;  ///< by machine and name
  bool decimal_comma = false;
};

/// Throws std::runtime_error with the file, the line and the cause.
History parse_history(std::string_view text, const std::filesystem::path& file);
History read_history(const std::filesystem::path& file);

}  // namespace lockstep
