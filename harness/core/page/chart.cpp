#include "harness/core/page/chart.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace lockstep {
namespace {

constexpr double kLeft = 46;
constexpr double kRight = 294;
constexpr double kTop = 8;
constexpr double kBottom = 108;

}  // namespace

std::string compact(double value) {
  for (const auto& [unit, letter] : {std::pair{1e9, "G"}, {1e6, "M"}, {1e3, "k"}}) {
    if (std::abs(value) >= unit * 0.9995 && std::abs(value) < 1e12)
      return fmt::format("{:.3g}{}", value / unit, letter);
  }
  return fmt::format("{:.3g}", value);
}

void Chart::line(std::vector<double> values, const char* style, std::size_t first) {
  if (scale_ == Scale::Logarithmic)
    std::ranges::transform(values, values.begin(), [](double value) { return std::log10(value); });
  lines_.push_back({.values = std::move(values), .style = style, .first = first});
}

void Chart::mark(std::size_t place, const char* style, bool before) {
  marks_.emplace_back(static_cast<double>(place) - (before ? 0.5 : 0), style);
}

Markup Chart::svg(const std::string& from, const std::string& to) const {
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  std::size_t count = 2;
  for (const Line& line : lines_) {
    count = std::max(count, line.first + line.values.size());
    for (const double value : line.values) {
      if (!std::isfinite(value)) continue;
      low = std::min(low, value);
      high = std::max(high, value);
    }
  }
  if (low > high) return markup("<p class=faint>No value is finite.</p>");
  // At least ±5%, so that a flat series looks flat.
  const double margin = std::max({(high - low) * 0.05, (std::abs(high) * 0.05) - ((high - low) / 2), 1e-300});
  low -= margin;
  high += margin;
  const auto x = [&](double place) {
    return kLeft + 3 + ((kRight - kLeft - 6) * place / static_cast<double>(count - 1));
  };

  const auto label = [&](double value) {
    return scale_ == Scale::Linear ? compact(value) : fmt::format("{:.0e}", std::pow(10, value));
  };

  Markup drawn;
  for (const auto& [place, style] : marks_) {
    drawn += markup(R"(<path class="{}" d="M{:.1f} {}V{}"/>)", style, x(place), kTop, kBottom);
  }
  for (const Line& line : lines_) {
    std::string path;
    bool joined = false;
    for (std::size_t place = line.first; const double value : line.values) {
      const double y = kBottom - ((kBottom - kTop) * (value - low) / (high - low));
      if (std::isfinite(y))
        path +=
            fmt::format("{}{:.1f} {:.1f}{}", joined ? 'L' : 'M', x(static_cast<double>(place)), y, joined ? "" : "h.1");
      joined = std::isfinite(y);
      ++place;
    }
    drawn += markup(R"(<path class="{}" d="{}"/>)", line.style, path);
  }
  return markup(R"(<svg class=chart viewBox="0 0 300 124" role=img><path class=axis d="M{0} {2}V{3}H{1}"/>{4})"
                R"(<text class=end x=42 y=14>{5}</text><text class=end x=42 y={3}>{6}</text>)"
                R"(<text x={0} y=121>{7}</text><text class=end x={1} y=121>{8}</text></svg>)",
                kLeft, kRight, kTop, kBottom, drawn, label(high), label(low), from, to);
}

}  // namespace lockstep
