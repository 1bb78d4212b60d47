#pragma once

#include <functional>
#include <lockstep/noise.hpp>
#include <mutex>
#include <set>
#include <string>

#include "harness/core/trace/precision.hpp"

namespace lockstep {

/// Finds the operators that turn float64 into a narrower format. Their rounding is far above what a float64 probe
/// measures, and would pass for a divergence.
class Narrowing {
 public:
  Tensors watch(const std::function<Tensors()>& work);

  [[nodiscard]] Precision coarsest() const { return coarsest_; }
  [[nodiscard]] const std::set<std::string>& operators() const { return operators_; }

 private:
  std::mutex mutex_;
  Precision coarsest_ = Precision::Float64;
  std::set<std::string> operators_;
};

}  // namespace lockstep
