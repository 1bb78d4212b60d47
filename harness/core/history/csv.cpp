#include "harness/core/history/csv.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace lockstep {
namespace {

constexpr std::string_view kSeparators = ",;\t\r\n";

bool may_begin_cell(std::string_view text, std::size_t place) {
  return place == 0 || kSeparators.find(text[place - 1]) != std::string_view::npos;
}

/// Apostrophes are looked past, so that text which has its own comes back with them.
bool leads_to_formula(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" '\"");
  return first != std::string_view::npos && std::string_view("=+-@\t\r").find(text[first]) != std::string_view::npos;
}

}  // namespace

bool CsvReader::next(Cells& cells) {
  if (place_ >= text_.size()) return false;
  start_ = place_;
  line_ = next_line_++;
  cells.assign(1, "");
  while (place_ < text_.size()) {
    const char c = text_[place_++];
    if (c == '\r' && text_.substr(place_).starts_with('\n')) ++place_;
    if (c == '\r' || c == '\n') break;
    if (c == delimiter_) {
      cells.emplace_back();
    } else if (c == '"' && cells.back().find_first_not_of(' ') == std::string::npos) {
      read_quoted(cells.back());
    } else {
      cells.back() += c;
    }
    if (cells.size() > kMostColumns) throw std::runtime_error(fmt::format("it has over {} columns", kMostColumns));
  }
  return true;
}

void CsvReader::read_quoted(std::string& cell) {
  for (cell.clear();; ++place_) {
    const std::size_t quote = text_.find('"', place_);
    if (quote == std::string_view::npos) throw std::runtime_error("a quote is never closed");
    cell += text_.substr(place_, quote - place_);
    place_ = quote + 1;
    if (!text_.substr(place_).starts_with('"')) break;
    cell += '"';
  }
  next_line_ += std::ranges::count(cell, '\n');
}

std::string csv_row(const Cells& cells, char delimiter) {
  std::string row;
  for (const std::string& cell : cells) {
    const char* quote = cell.find_first_of(",;\t\r\n\"") != std::string::npos ? "\"" : "";
    row += quote;
    for (const char c : cell) row.append(c == '"' ? 2 : 1, c);
    row.append(quote).push_back(delimiter);
  }
  row.back() = '\n';
  return row;
}

std::string guarded(std::string_view text) {
  std::string cell;
  for (std::size_t place = 0; place < text.size(); ++place) {
    if (may_begin_cell(text, place) && leads_to_formula(text.substr(place))) cell += '\'';
    cell += text[place];
  }
  return cell;
}

std::string unguarded(std::string_view cell) {
  std::string text;
  for (std::size_t place = 0; place < cell.size(); ++place) {
    const bool guard = cell[place] == '\'' && may_begin_cell(cell, place) && leads_to_formula(cell.substr(place));
    if (!guard) text += cell[place];
  }
  return text;
}

}  // namespace lockstep
