// The state of LibTorch's own optimizers, under the names that Python gives it.
#pragma once

#include <torch/optim/optimizer.h>

#include <lockstep/noise.hpp>

namespace lockstep {

/// Whether it is exactly SGD, Adam, AdamW, Adagrad or RMSprop. These treat each element alone, and the slots are all
/// of their state.
bool is_stock(const torch::optim::Optimizer& optimizer);

/// As NAME/SLOT, for those of the parameters that have any. Another optimizer has none.
Tensors optimizer_state_of(torch::optim::Optimizer& optimizer, const Tensors& parameters);

/// Replaces the state of a stock optimizer with copies of the slots, in each parameter's format.
void load_optimizer_state(torch::optim::Optimizer& optimizer, const Tensors& parameters, const Tensors& slots);

}  // namespace lockstep
