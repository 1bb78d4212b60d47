#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "harness/core/judge/comparison.hpp"

namespace lockstep {

/// The relative error of each tensor at each step around a divergence.
struct HeatMap {
  struct Cell {
    double gap = 0;
    bool parts = false;
  };
  struct Tensor {
    std::string key;
    std::vector<std::optional<Cell>> cells;  ///< one a step
  };

  std::vector<std::int64_t> steps;
  std::vector<Tensor> tensors;  ///< in the order in which they are judged
  std::size_t left_out = 0;
};

/// Keeps the comparisons of the last few steps. A copy is cheap.
class HeatMapper {
 public:
  static constexpr std::int64_t kSteps = 12;
  static constexpr std::size_t kMostTensors = 200;

  void add(std::int64_t step, Comparisons rows);
  /// Of too many tensors it keeps `first`, and evenly spaced ones of each kind.
  [[nodiscard]] HeatMap map(const std::string& first) const;

 private:
  std::deque<std::pair<std::int64_t, std::shared_ptr<const Comparisons>>> kept_;
};

}  // namespace lockstep
