#include "harness/core/history/spellings.hpp"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <cstring>
#include <ctime>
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

/// The seconds from midnight in UTC that the rest of a cell gives.
std::optional<double> clock_in(const char* text) {
  text += std::strspn(text, "Tt, ");
  if (*text == '\0') return 0;
  for (const char* format : {"%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p", "%H%M%S"}) {
    std::tm clock{};
    const char* rest = strptime(text, format, &clock);
    if (rest == nullptr) continue;
    double seconds = (clock.tm_hour * 3600) + (clock.tm_min * 60) + clock.tm_sec;
    if (*rest == '.' || *rest == ',') {
      for (double unit = 0.1; std::isdigit(static_cast<unsigned char>(*++rest)) != 0; unit /= 10)
        seconds += unit * (*rest - '0');
    }
    for (const char* zone : {"", " %z", " UTC", " GMT"}) {
      clock.tm_gmtoff = 0;
      const char* end = strptime(rest, zone, &clock);
      if (end != nullptr && *end == '\0') return seconds - static_cast<double>(clock.tm_gmtoff);
    }
  }
  return std::nullopt;
}

std::optional<double> time_with(const std::string& cell, std::initializer_list<const char*> formats) {
  for (const char* format : formats) {
    std::tm date{};
    const char* rest = strptime(cell.c_str(), format, &date);
    if (rest == nullptr || date.tm_year < 70 || std::isdigit(static_cast<unsigned char>(*rest)) != 0) continue;
    const int day = date.tm_mday;
    const auto midnight = static_cast<double>(timegm(&date));
    if (const auto clock = clock_in(rest); clock && date.tm_mday == day) return midnight + *clock;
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
