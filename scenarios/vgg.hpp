#pragma once

#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <lockstep/noise.hpp>

namespace lockstep {

/// VGG16 (Simonyan and Zisserman, 2015) for 32×32 images, with torchvision's names and initialisation. The published
/// model has a width of 64.
class Vgg16 : public torch::nn::Module {
 public:
  Vgg16(std::int64_t width, std::int64_t hidden, std::int64_t classes, bool batch_norm);

  at::Tensor forward(const at::Tensor& images, Context& context);

 private:
  torch::nn::Sequential features_;
  std::vector<torch::nn::Linear> classifier_;
};

}  // namespace lockstep
