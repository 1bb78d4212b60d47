#include "harness/core/history/history.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>

#include "harness/core/history/spellings.hpp"
#include "harness/core/system/files.hpp"
#include "harness/core/trace/json_text.hpp"

namespace lockstep {
namespace {

constexpr std::array kRequired{"time", "commit", "name", "machine", "samples_per_second"};
constexpr std::size_t kLongestTitle = 50;  // lines

/// Spreadsheets pad with several kinds of space.
std::string tidied(std::string cell) {
  for (const std::string_view space : {"\u00a0", "\u202f"}) {
    for (std::size_t place = 0; (place = cell.find(space, place)) != std::string::npos;)
      cell.replace(place, space.size(), " ");
  }
  cell.erase(cell.find_last_not_of(" \t\r\n") + 1);
  return cell.erase(0, cell.find_first_not_of(" \t\r\n"));
}

bool names(const std::string& heading, std::string_view column) {
  return std::ranges::equal(tidied(heading), column, {},
                            [](unsigned char c) { return c == ' ' ? '_' : std::tolower(c); });
}

class RowReader {
 public:
  explicit RowReader(const Sheet& sheet) : sheet_(&sheet) {
    for (const char* name : kRequired) places_[name] = sheet.column(name);
    for (const char* name : {"libtorch", "driver", "accepted", "deterministic_ratio", "history_version"})
      places_[name] = sheet.column(name);
  }

  void add(const Cells& cells, std::size_t line) {
    cells_ = &cells;
    const std::size_t width = sheet_->header.size();
    const auto filled = [](const std::string& cell) { return !tidied(cell).empty(); };
    const bool comment = cells.front().starts_with('#') && (cell("time").empty() || places_["time"] == 0);
    if (std::ranges::none_of(cells, filled) || comment || names(cell("time"), "time")) return;
    if (cells.size() > width && std::any_of(cells.begin() + static_cast<std::ptrdiff_t>(width), cells.end(), filled)) {
      throw std::runtime_error(fmt::format("it has {} cells, and the header {}; quote a cell that holds a '{}'",
                                           cells.size(), width, sheet_->rows.delimiter()));
    }
    if (readings_.size() == kMostRuns) throw std::runtime_error(fmt::format("the limit is {} rows", kMostRuns));
    if (const auto version = read_number(cell("history_version"))[0]; version > kHistoryVersion) {
      throw std::runtime_error(
          fmt::format("it has version {}, and this lockstep reads up to {}; upgrade it", *version, kHistoryVersion));
    }

    const std::string time = cell("time");
    const std::string rate = cell("samples_per_second");
    readings_.push_back({read_time(time), read_rate(rate)});
    times_.add(readings_.back()[0], time, line);
    rates_.add(readings_.back()[1], rate, line);
    std::vector<TimedRun>& runs = series_[{required("machine"), required("name")}];
    places_of_runs_.emplace_back(&runs, runs.size());
    runs.push_back({.commit = commit(),
                    .libtorch = text("libtorch"),
                    .driver = text("driver"),
                    .accepted = text("accepted"),
                    .line = line,
                    .is_of_diff = places_["deterministic_ratio"] < width && cell("deterministic_ratio").empty()});
  }

  History finish() {
    const std::size_t for_times = times_.convention();
    const std::size_t for_rates = rates_.convention();
    for (std::size_t row = 0; row < readings_.size(); ++row) {
      TimedRun& run = places_of_runs_[row].first->at(places_of_runs_[row].second);
      run.time = *readings_[row][0].at(for_times);
      run.rate = *readings_[row][1].at(for_rates);
    }
    History history{.decimal_comma = for_rates == 1};
    for (auto& [key, runs] : series_) {
      // A spreadsheet may have dropped the seconds or the whole clock. Equal times keep the order of the file.
      if (runs.front().time > runs.back().time) std::ranges::reverse(runs);
      std::ranges::stable_sort(runs, {}, &TimedRun::time);
      history.series.push_back({.name = key.second, .machine = key.first, .runs = std::move(runs)});
    }
    return history;
  }

 private:
  [[nodiscard]] std::string cell(std::string_view column) const {
    const std::size_t place = places_.at(column);
    return place < std::min(cells_->size(), sheet_->header.size()) ? tidied((*cells_)[place]) : "";
  }

  [[nodiscard]] std::string text(std::string_view column) const {
    const std::string found = cell(column);
    if (found != as_utf8(found))
      throw std::runtime_error(fmt::format("{} is not in UTF-8; save it as CSV UTF-8", column));
    return unguarded(found);
  }

  [[nodiscard]] std::string required(std::string_view column) const {
    std::string found = text(column);
    if (found.empty()) throw std::runtime_error(fmt::format("{} is empty", column));
    return found;
  }

  [[nodiscard]] std::string commit() const {
    std::string found = required("commit");
    if (const Readings number = read_number(found); found.find("E+") != std::string::npos && (number[0] || number[1])) {
      throw std::runtime_error(
          fmt::format("a spreadsheet has made the number {} of a commit; put it back, as text", found));
    }
    return found;
  }

  [[nodiscard]] Readings read_rate(const std::string& cell) const {
    Readings readings = read_number(cell);
    for (std::optional<double>& reading : readings) {
      if (reading <= 0) reading.reset();
    }
    // Where commas part the cells, a lone point is a decimal point.
    const bool lone_point = std::ranges::count(cell, '.') == 1 && cell.find(',') == std::string::npos;
    if (sheet_->rows.delimiter() == ',' && lone_point) readings[1].reset();
    return readings;
  }

  const Sheet* sheet_;
  std::map<std::string_view, std::size_t> places_;
  const Cells* cells_ = nullptr;
  Column times_{"time", "write it as in 2026-12-25T03:00:00Z"};
  Column rates_{"samples_per_second", "write a number above 0, as in 1234.5"};
  std::map<std::pair<std::string, std::string>, std::vector<TimedRun>> series_;
  std::vector<std::array<Readings, 2>> readings_;  ///< of each row's time and rate
  std::vector<std::pair<std::vector<TimedRun>*, std::size_t>> places_of_runs_;
};

}  // namespace

std::size_t Sheet::column(std::string_view name) const {
  return std::ranges::find_if(header, [&](const std::string& heading) { return names(heading, name); }) -
         header.begin();
}

Sheet Sheet::find_in(std::string_view text) {
  if (text.starts_with("\ufeff")) text.remove_prefix(3);
  if (text.substr(0, 100).find('\0') != std::string_view::npos) {
    throw std::runtime_error("it is in UTF-16 or no text at all; save it as CSV UTF-8");
  }
  std::vector<const char*> fewest(kRequired.begin(), kRequired.end());
  for (const char delimiter : {',', ';', '\t', '|'}) {
    Sheet sheet{.rows = CsvReader(text, delimiter)};
    while (sheet.rows.line() < kLongestTitle && sheet.rows.next(sheet.header)) {
      std::vector<const char*> missing;
      for (const char* name : kRequired) {
        const auto count = std::ranges::count_if(sheet.header, [&](const auto& cell) { return names(cell, name); });
        if (count > 1) throw std::runtime_error(fmt::format("it has {} columns named {}", count, name));
        if (count == 0) missing.push_back(name);
      }
      if (missing.empty()) return sheet;
      if (missing.size() < fewest.size()) fewest = missing;
    }
  }
  throw std::runtime_error(fmt::format("its header has no column {}", fmt::join(fewest, ", ")));
}

History parse_history(std::string_view text, const std::filesystem::path& file) {
  std::optional<Sheet> sheet;
  bool in_rows = false;
  try {
    sheet = Sheet::find_in(text);
    RowReader reader(*sheet);
    in_rows = true;
    for (Cells cells; sheet->rows.next(cells);) reader.add(cells, sheet->rows.line());
    in_rows = false;
    return reader.finish();
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(fmt::format("{}{}: {}", file.string(),
                                         in_rows ? fmt::format(", line {}", sheet->rows.line()) : "", error.what()));
  }
}

History read_history(const std::filesystem::path& file) {
  return parse_history(read_file(file, kLargestHistory), file);
}

}  // namespace lockstep
