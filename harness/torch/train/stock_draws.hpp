// LibTorch's own random operators draw from one global generator, so what a sample gets depends on how the batch
// is split and on which thread comes first. A check gives them the Context's keyed noise instead, on both sides.
#pragma once

#include <optional>
#include <string>

#include "harness/torch/train/config.hpp"
#include "harness/torch/train/interceptor.hpp"

namespace lockstep {

struct StockDraws {
  SampleAxes axes;
  std::optional<std::string> on_host;  ///< an operator whose noise is drawn sample by sample, on the CPU
  std::optional<std::string> unkeyed;  ///< an operator that draws in some other way
};

/// Runs the model on two batch sizes, and sees which axis of each draw follows.
StockDraws find_stock_draws(const TrainingConfig& config);

/// While it lives, the training's stock draws on this thread come from `context`.
class KeyedDraws {
 public:
  KeyedDraws(const TrainingConfig& config, Context& context);

 private:
  std::optional<Interceptor> interceptor_;
};

}  // namespace lockstep
