// Numbers and times as spreadsheets write them. A cell alone may be ambiguous, so a column is read as a whole.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

/// What a cell means under each of two conventions, where it is valid under them.
using Readings = std::array<std::optional<double>, 2>;

/// With a decimal point, and with a decimal comma. Thousands may be grouped.
Readings read_number(const std::string& cell);

/// In seconds since 1970: with the day first, and with the month first. A time with no zone is in UTC.
Readings read_time(const std::string& cell);

/// Collects a column's cells, and finds the one convention that fits them all.
class Column {
 public:
  /// `remedy` says how to write a cell beyond doubt.
  Column(std::string name, std::string remedy) : name_(std::move(name)), remedy_(std::move(remedy)) {}

  /// Throws std::runtime_error if no convention fits this cell and those before it.
  void add(const Readings& readings, const std::string& cell, std::size_t line);
  /// 0 or 1. Throws std::runtime_error if both fit and disagree.
  [[nodiscard]] std::size_t convention() const;

 private:
  std::string name_;
  std::string remedy_;
  std::array<std::string, 2> ruled_out_by_;
  std::string doubtful_;
};

}  // namespace lockstep
