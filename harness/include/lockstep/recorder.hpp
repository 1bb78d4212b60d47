#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

namespace detail {
class LoopObserver;
}

/// Makes a training loop of your own a side of `diff`. In a program that `diff` did not start, it does nothing.
///
/// Make it before the loop, on the loop's thread, once the modules are on their device and in their format.
class Recorder {
 public:
  using Modules = std::vector<std::pair<std::string, std::reference_wrapper<torch::nn::Module>>>;
  using Optimizers = std::vector<std::reference_wrapper<torch::optim::Optimizer>>;

  Recorder(torch::nn::Module& model, torch::optim::Optimizer& optimizer);
  /// Each module's name goes before those of its tensors. A step ends when every optimizer has made an update.
  Recorder(const Modules& modules, const Optimizers& optimizers);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  /// In place of `optimizer.step(closure)`. Under `diff`, the last step that is asked for ends the training.
  at::Tensor step(torch::optim::Optimizer& optimizer, const torch::optim::Optimizer::LossClosure& closure = nullptr);

  /// Optional: a further result of this step to compare. Those of one name are joined along their first dimension.
  void compare(const std::string& name, const at::Tensor& value);

 private:
  std::unique_ptr<detail::LoopObserver> observer_;
};

}  // namespace lockstep
