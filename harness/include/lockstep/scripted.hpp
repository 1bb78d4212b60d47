#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

namespace lockstep {

/// A TorchScript module as a torch::nn::Module, with the same tensors under the same names.
class Scripted : public torch::nn::Module {
 public:
  explicit Scripted(const torch::jit::Module& module);

  c10::IValue forward(std::vector<c10::IValue> inputs) { return module_.forward(std::move(inputs)); }
  void train(bool on = true) override;

 private:
  torch::jit::Module module_;
};

}  // namespace lockstep
