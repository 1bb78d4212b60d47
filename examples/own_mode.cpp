#include <lockstep/lockstep.hpp>

// SGD with momentum in three calls, however many parameters there are.
void foreach_sgd(lockstep::Update& update) {
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> momenta;
  for (const auto& [name, parameter] : update.parameters) {
    const std::string slot = name + "/momentum_buffer";
    if (update.slots.find(slot) == nullptr) update.slots.set(slot, at::zeros_like(parameter));
    momenta.push_back(update.slots[slot]);
    gradients.push_back(parameter.grad());
  }
  at::_foreach_mul_(momenta, std::get<lockstep::Sgd>(update.recipe.optimizer).momentum);
  at::_foreach_add_(momenta, gradients);
  at::_foreach_add_(update.parameters.values(), momenta, -update.lr);
}

const bool kForeachSgd =
    lockstep::register_mode("foreach-sgd", lockstep::Mode<>{.scenarios = {"regression"}, .update = foreach_sgd});
