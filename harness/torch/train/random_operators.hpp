// LibTorch's random operators, taken apart so that their noise can come from elsewhere.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <functional>
#include <mutex>
#include <optional>

namespace lockstep {

/// Hold it to draw from the CPU's global generator while another thread may be in `call_with_seeds`.
std::mutex& global_generator_lock();

/// Whether the operator may draw from the global generator.
bool may_draw(const c10::OperatorHandle& op);

/// Gives the factors, each 0 or 1/(1 − probability), that dropout applies to `x`. Some lengths of `shape` may be 1.
using DropoutMask = std::function<at::Tensor(const at::Tensor& x, at::IntArrayRef shape, double probability)>;

/// If the call is one of dropout, or of a recurrent layer or attention with dropout inside, makes it with these masks.
bool call_with_masks(const c10::OperatorHandle& op, torch::jit::Stack& stack, const DropoutMask& mask);

/// Makes any other call that draws, with one seed for each part of its result along `axis`, or one for all of it.
/// The parts are drawn on the CPU and in float64, so that neither the device nor the format changes them.
/// `seeds_for` gets the result's shape, and sets the axis.
using SeedsFor = std::function<at::Tensor(at::IntArrayRef shape, std::optional<std::int64_t>& axis)>;
void call_with_seeds(const c10::OperatorHandle& op, torch::jit::Stack& stack, const SeedsFor& seeds_for);

/// Whether the operator is one for `call_with_seeds`: it gives one tensor, and all that it does is to draw.
bool only_draws(const c10::OperatorHandle& op);

}  // namespace lockstep
