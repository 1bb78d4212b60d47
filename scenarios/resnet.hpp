#pragma once

#include <torch/nn/modules.h>

#include <lockstep/noise.hpp>

namespace lockstep {

/// ResNet-50 (He and others, 2016), with torchvision's names, strides and initialisation. The published model has a
/// width of 64.
class ResNet50 : public torch::nn::Module {
 public:
  ResNet50(std::int64_t width, std::int64_t classes);

  at::Tensor forward(const at::Tensor& images, Context& context);

 private:
  torch::nn::Conv2d conv1_;
  torch::nn::BatchNorm2d bn1_;
  std::vector<torch::nn::Sequential> layers_;
  torch::nn::Linear fc_{nullptr};
};

}  // namespace lockstep
