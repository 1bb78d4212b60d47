#include "harness/core/history/spellings.hpp"

#define ONLY_C_LOCALE 1  // NOLINT: the library's own switch; through libstdc++'s locale it reads PM as AM
#include <date/date.h>
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <sstream>
#include <stdexcept>
#include <string_view>

namespace lockstep {
namespace {

std::optional<double> number_with(std::string_view cell, char point, char group) {
  const std::string marks{group, ' ', '\''};
  const std::size_t whole = std::min(cell.find_first_of(std::string{point, 'e', 'E'}), cell.size());
  const bool grouped = cell.find_first_of(marks) != std::string_view::npos;
  std::string plain;
  for (std::size_t place = 0; place < cell.size(); ++place) {
    const bool mark = marks.find(cell[place]) != std::string::npos;
    const bool due = grouped && place < whole && (whole - place) % 4 == 0;
    if (mark != due || (mark && (place == 0 || cell[0] == '0'))) return std::nullopt;
    if (!mark) plain += cell[place] == point ? '.' : cell[place];
  }
  double value = 0;
  const char* end = std::to_address(plain.end());
  const auto [stop, problem] = std::from_chars(plain.data() + (plain.starts_with('+') ? 1 : 0), end, value);
  return problem == std::errc() && stop == end && std::isfinite(value) ? std::optional(value) : std::nullopt;
}

/// The seconds may have 12 characters, to hold nanoseconds. So many digits of whole seconds still fit this unit.
using Fields = date::fields<std::chrono::microseconds>;

/// The rest of the text, if it begins in this format.
std::optional<std::string> after(const char* format, const std::string& text, Fields& fields,
                                 std::chrono::minutes* offset = nullptr) {
  static thread_local std::istringstream stream;  // a new one would cost more than the parsing
  stream.clear();
  stream.str(text);
  if (date::from_stream(stream, format, fields, static_cast<std::string*>(nullptr), offset).fail()) return std::nullopt;
  return text.substr(text.size() - static_cast<std::size_t>(std::max<std::streamsize>(0, stream.rdbuf()->in_avail())));
}

std::optional<std::chrono::minutes> offset_in(std::string zone) {
  zone.erase(0, zone.find_first_not_of(' '));
  if (zone.empty() || zone == "Z" || zone == "UTC" || zone == "GMT") return std::chrono::minutes(0);
  if (zone[0] != '+' && zone[0] != '-') return std::nullopt;
  for (const char* format : {"%Ez", "%z"}) {
    Fields unused;
    if (std::chrono::minutes offset{}; after(format, zone, unused, &offset) == "") return offset;
  }
  return std::nullopt;
}

/// The seconds from midnight in UTC that the rest of a cell gives.
std::optional<double> clock_in(std::string text) {
  text.erase(0, text.find_first_not_of("Tt, "));
  if (text.empty()) return 0;
  std::ranges::replace(text, ',', '.');
  for (const char* format : {"%H:%M:%12S", "%H:%M", "%I:%M:%12S %p", "%I:%M %p", "%H%M%12S"}) {
    Fields clock;
    const std::optional<std::string> zone = after(format, text, clock);
    if (!zone || clock.tod.hours().count() > 23 || clock.tod.minutes().count() > 59 || clock.tod.seconds().count() > 60)
      continue;
    if (const auto offset = offset_in(*zone))
      return std::chrono::duration<double>(clock.tod.to_duration() - *offset).count();
  }
  return std::nullopt;
}

std::optional<double> time_with(const std::string& cell, std::initializer_list<const char*> formats) {
  for (const char* format : formats) {
    Fields day;
    const std::optional<std::string> rest = after(format, cell, day);
    if (!rest || !day.ymd.ok() || day.ymd.year() < date::year(1970) ||
        std::isdigit(static_cast<unsigned char>((*rest)[0])) != 0)
      continue;
    if (const auto clock = clock_in(*rest))
      return std::chrono::duration<double>(date::sys_days(day.ymd).time_since_epoch()).count() + *clock;
  }
  return std::nullopt;
}

/// Spreadsheets count days from the end of 1899.
std::optional<double> time_of_serial(const std::string& cell) {
  constexpr double kEpoch = 25'569;
  for (const std::optional<double> days : read_number(cell)) {
    if (days && *days > kEpoch && *days < 3 * kEpoch) return (*days - kEpoch) * 86'400;
  }
  return std::nullopt;
}

}  // namespace

Readings read_number(const std::string& cell) { return {number_with(cell, '.', ','), number_with(cell, ',', '.')}; }

Readings read_time(const std::string& cell) {
  std::optional<double> time = time_with(cell, {"%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%d %b %Y",
                                                "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y", "%a, %d %b %Y"});
  if (!time) time = time_of_serial(cell);
  if (!time && cell.find_first_not_of("0123456789") >= 8 && cell.size() >= 8) time = time_with(cell, {"%Y%m%d"});
  if (time) return {time, time};
  return {time_with(cell, {"%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y"}), time_with(cell, {"%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y"})};
}

void Column::add(const Readings& readings, const std::string& cell, std::size_t line) {
  const auto here = [&] { return fmt::format("'{:.80}' on line {}", cell, line); };
  if (!readings[0] && !readings[1]) throw std::runtime_error(fmt::format("{} is '{:.80}'; {}", name_, cell, remedy_));
  for (const std::size_t convention : {0, 1}) {
    if (!readings.at(convention) && ruled_out_by_.at(convention).empty()) ruled_out_by_.at(convention) = here();
  }
  if (!ruled_out_by_[0].empty() && !ruled_out_by_[1].empty()) {
    throw std::runtime_error(fmt::format("{} is spelt in two ways, as {} and as {}; {}", name_, ruled_out_by_[0],
                                         ruled_out_by_[1], remedy_));
  }
  if (readings[0] != readings[1] && doubtful_.empty()) doubtful_ = here();
}

std::size_t Column::convention() const {
  if (!ruled_out_by_[0].empty()) return 1;
  if (!ruled_out_by_[1].empty() || doubtful_.empty()) return 0;
  throw std::runtime_error(
      fmt::format("{} {} can be read in two ways, and no other row settles it; {}", name_, doubtful_, remedy_));
}

}  // namespace lockstep
