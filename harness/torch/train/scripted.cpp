#include <lockstep/scripted.hpp>

namespace lockstep {

Scripted::Scripted(const torch::jit::Module& module) : Module(module.type()->name().value().name()), module_(module) {
  for (const auto& [name, parameter] : module.named_parameters(/*recurse=*/false))
    register_parameter(name, parameter, parameter.requires_grad());
  for (const auto& [name, buffer] : module.named_buffers(/*recurse=*/false)) register_buffer(name, buffer);
  for (const auto& [name, child] : module.named_children()) register_module(name, std::make_shared<Scripted>(child));
  if (module_.hasattr("training")) module_.setattr("training", true);
}

void Scripted::train(bool on) {
  Module::train(on);
  if (module_.hasattr("training")) module_.setattr("training", on);
}

}  // namespace lockstep
