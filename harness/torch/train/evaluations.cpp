#include "harness/torch/train/evaluations.hpp"

#include <fmt/format.h>

#include "harness/torch/train/model.hpp"

namespace lockstep {

Optimizer::Closure Evaluations::closure_for(const Tensors& parameters, const at::Tensor& loss, Optimizer::Closure again,
                                            Tensors leader) {
  kept_ = {};
  return [this, parameters, again = std::move(again), leader = std::move(leader), latest = loss.detach(),
          weights = copy_of(parameters), count = 0]() mutable {
    const auto keep = [&](const std::string& name, const at::Tensor& own) {
      const std::string key = fmt::format("{}/evaluation-{}", name, count);
      const at::Tensor* given = leader.find(key);
      kept_.set(key, (given != nullptr ? given->to(own.device(), own.scalar_type()) : own).clone());
      return kept_[key].clone();
    };
    const auto stands_still = [&](const auto& item) { return item.second.equal(weights[item.first]); };
    if (!std::ranges::all_of(parameters, stands_still)) {
      ++count;
      weights = copy_of(parameters);
      const at::AutoGradMode with_grad(true);
      latest = again().detach();
      for (const auto& [name, gradient] : gradients_of(parameters))
        parameters[name].mutable_grad() = keep(name, gradient);
    }
    return keep("loss", latest.to(at::kDouble));
  };
}

}  // namespace lockstep
