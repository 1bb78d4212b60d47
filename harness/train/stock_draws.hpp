// LibTorch's own dropout, rand and randn draw from one global generator, so what a sample gets depends on how the batch
// is split and on which thread comes first. A check gives them the Context's keyed noise instead, on both sides.
#pragma once

#include <optional>
#include <string>

#include "harness/train/interceptor.hpp"
#include "harness/train/job.hpp"

namespace lockstep {

struct StockDraws {
  SampleAxes axes;
  std::optional<std::string> unkeyed;  ///< an operator that draws in some other way
};

/// Runs the model on two batch sizes, and sees which axis of each draw follows.
StockDraws find_stock_draws(const Job& job);

/// While it lives, the job's stock draws on this thread come from `context`.
class KeyedDraws {
 public:
  KeyedDraws(const Job& job, Context& context);

 private:
  std::optional<Interceptor> interceptor_;
};

}  // namespace lockstep
