#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

using Cells = std::vector<std::string>;

inline constexpr std::size_t kMostColumns = 16'384;

/// The rows of RFC 4180 text, with any delimiter and any line ends.
class CsvReader {
 public:
  CsvReader(std::string_view text, char delimiter) : text_(text), delimiter_(delimiter) {}

  /// False at the end. Throws std::runtime_error if a quote is never closed or the row is too wide.
  bool next(Cells& cells);

  /// The line on which the last row began, from 1, and where in the text.
  [[nodiscard]] std::size_t line() const { return line_; }
  [[nodiscard]] const char* start() const { return text_.data() + start_; }
  [[nodiscard]] char delimiter() const { return delimiter_; }

 private:
  void read_quoted(std::string& cell);

  std::string_view text_;
  char delimiter_;
  std::size_t place_ = 0;
  std::size_t start_ = 0;
  std::size_t line_ = 0;
  std::size_t next_line_ = 1;
};

std::string csv_row(const Cells& cells, char delimiter);

/// With an apostrophe wherever a spreadsheet could take the text for a formula, whichever delimiter it splits at.
std::string guarded(std::string_view text);
std::string unguarded(std::string_view cell);

}  // namespace lockstep
