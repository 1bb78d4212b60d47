#pragma once

#include <functional>
#include <lockstep/scenario.hpp>

namespace lockstep::detail {

/// A mode's own ways to do what a forward pass asks of its Context. Where one is empty, the plain way applies.
struct Overrides {
  std::function<at::Tensor(const at::Tensor& x, const Context::Region&, Context&)> region;
  std::function<at::Tensor(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value)> causal_attention;
  std::function<at::Tensor(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias)> linear;
  std::function<at::Tensor(const at::Tensor& x)> all_gather;
  std::int64_t first_row = 0;
  std::function<Loss(torch::nn::Module&, const Batch&, Context&)> loss;  ///< in place of the whole of it
};

}  // namespace lockstep::detail
