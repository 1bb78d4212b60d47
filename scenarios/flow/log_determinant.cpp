#include "scenarios/flow/log_determinant.hpp"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/autograd.h>
#include <torch/types.h>

#include <cmath>

namespace lockstep::flow {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// P(N ≥ least), summed upwards: one minus the rest would cancel.
double poisson_tail(std::int64_t least) {
  if (least <= 0) return 1;
  double tail = 0;
  double term = std::exp(-kPoissonMean);
  for (std::int64_t n = 1; n < least + 40; ++n) {
    term *= kPoissonMean / static_cast<double>(n);
    if (n >= least) tail += term;
  }
  return tail;
}

struct Sums {
  at::Tensor value;    ///< Σ (−1)ᵏ⁺¹ cₖ εᵀJᵏε / k
  at::Tensor neumann;  ///< Σ (−1)ᵏ cₖ εᵀJᵏ, from k = 0
};

Sums sum_series(const at::Tensor& g, const at::Tensor& x, const at::Tensor& probe, Series series) {
  const at::AutoGradMode no_grad(false);
  Sums sums{.value = at::zeros({x.size(0)}, x.options()), .neumann = probe.clone()};
  at::Tensor power = probe;
  for (std::int64_t k = 1; k <= series.certain + series.drawn; ++k) {
    power = torch::autograd::grad({g}, {x}, {power}, /*retain_graph=*/true)[0];
    const double signed_weight = (k % 2 == 0 ? 1 : -1) / poisson_tail(k - series.certain);
    sums.neumann.add_(power, signed_weight);
    sums.value.sub_((power * probe).flatten(1).sum(1), signed_weight / static_cast<double>(k));
  }
  return sums;
}

class MemorySaving : public torch::autograd::Function<MemorySaving> {
 public:
  /// `inputs` are x and then the branch's weights.
  static variable_list forward(AutogradContext* context, torch::nn::Sequential* branch, const at::Tensor* probe,
                               Series series, at::TensorList inputs) {
    const at::AutoGradMode with_grad(true);
    // Autograd orders nodes by a counter of the thread that made them. If a GPU's own thread made those of the second
    // derivative, the order of the sums would depend on all that the process had run before.
    c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
    const auto restore = c10::make_scope_exit(
        [&autograd, before = autograd.get_multithreading_enabled()] { autograd.set_multithreading_enabled(before); });
    autograd.set_multithreading_enabled(false);

    variable_list leaves = inputs.vec();
    leaves[0] = inputs[0].detach().requires_grad_();
    const at::Tensor g = (*branch)->forward(leaves[0]);
    const Sums sums = sum_series(g, leaves[0], *probe, series);

    // The surrogate, stopgrad(neumann)·Jε, has the gradient of the log-determinant, though not its value.
    const at::Tensor through = torch::autograd::grad({g}, {leaves[0]}, {sums.neumann}, true, /*create_graph=*/true)[0];
    variable_list slopes = torch::autograd::grad({(through * *probe).sum()}, leaves, {}, true, false, true);
    for (std::size_t i = 0; i < slopes.size(); ++i) {
      if (!slopes[i].defined()) slopes[i] = at::zeros_like(leaves[i]);  // the last bias is not in J
    }
    context->saved_data["g"] = g;
    context->saved_data["leaves"] = leaves;
    context->saved_data["slopes"] = slopes;
    return {g.detach(), sums.value};
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    const variable_list slopes = context->saved_data["slopes"].toTensorVector();
    const variable_list through_g = torch::autograd::grad(
        {context->saved_data["g"].toTensor()}, context->saved_data["leaves"].toTensorVector(), {incoming[0]});
    context->saved_data.clear();
    variable_list gradients(3);  // none for the branch, the probe and the series
    for (std::size_t i = 0; i < slopes.size(); ++i) gradients.push_back(through_g[i] + slopes[i] * incoming[1][0]);
    return gradients;
  }
};

}  // namespace

std::int64_t poisson_quantile(double uniform) {
  std::int64_t n = 0;
  while (poisson_tail(n + 1) >= 1 - uniform) ++n;
  return n;
}

Residual estimate(torch::nn::Sequential& branch, const at::Tensor& x, const at::Tensor& probe, Series series) {
  if (at::GradMode::is_enabled()) {
    variable_list inputs = branch->parameters();
    std::erase_if(inputs, [](const at::Tensor& weight) { return !weight.requires_grad(); });
    inputs.insert(inputs.begin(), x);
    const variable_list results = MemorySaving::apply(&branch, &probe, series, at::TensorList(inputs));
    return {.value = results[0], .log_determinant = results[1]};
  }
  const at::AutoGradMode with_grad(true);
  const at::Tensor leaf = x.detach().requires_grad_();
  const at::Tensor g = branch->forward(leaf);
  return {.value = g.detach(), .log_determinant = sum_series(g, leaf, probe, series).value};
}

}  // namespace lockstep::flow
