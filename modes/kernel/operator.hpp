#pragma once

#include <ATen/core/Tensor.h>

#include <lockstep/recipe.hpp>

namespace lockstep::kernel {

/// The members are padded to a multiple of this, so that no vector is partly filled.
inline constexpr std::int64_t kBlock = 32;

/// Calls lockstep::ensemble_step_. As an operator it is seen by the audit, which runs it again in float64.
/// `state` is the weights, both moments and the gradients, each 3 × members.
/// `outputs` is samples × members, or empty.
void ensemble_step(const std::array<at::Tensor, 4>& state, const at::Tensor& losses, const at::Tensor& outputs,
                   const at::Tensor& x, double weight, const Adam& adam, std::int64_t step);

}  // namespace lockstep::kernel
