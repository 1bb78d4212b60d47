#pragma once

#include <cstdint>
#include <vector>

#include "harness/core/report/markup.hpp"

namespace lockstep {

/// A small chart of values against their place in a sequence.
class Chart {
 public:
  enum class Scale : std::uint8_t { Linear, Logarithmic };

  explicit Chart(Scale scale = Scale::Linear) : scale_(scale) {}

  /// `style` is a class of the style sheet. Values that are not finite leave a gap.
  void line(std::vector<double> values, const char* style, std::size_t first = 0);
  /// A vertical line just before that place, or at it.
  void mark(std::size_t place, const char* style, bool before = true);

  /// `from` and `to` label the two ends of the sequence.
  [[nodiscard]] Markup svg(const std::string& from, const std::string& to) const;

 private:
  struct Line {
    std::vector<double> values;
    const char* style;
    std::size_t first;
  };

  Scale scale_;
  std::vector<Line> lines_;
  std::vector<std::pair<double, const char*>> marks_;
};

/// To three digits, as in 1.25M.
std::string compact(double value);

}  // namespace lockstep
