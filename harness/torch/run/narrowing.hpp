#pragma once

#include <functional>
#include <lockstep/noise.hpp>
#include <mutex>

#include "harness/core/engine/source.hpp"

namespace lockstep {

/// Finds the operators that turn float64 into a narrower format. Their rounding is far above what a float64 probe
/// measures, and would pass for a divergence.
class Narrowing {
 public:
  Tensors watch(const std::function<Tensors()>& work);

  [[nodiscard]] const Narrowed& found() const { return found_; }

 private:
  std::mutex mutex_;
  Narrowed found_;
};

}  // namespace lockstep
