#pragma once

#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <lockstep/noise.hpp>

namespace lockstep {

struct VggShape {
  std::int64_t width;   ///< of the first convolution
  std::int64_t pooled;  ///< the side of the feature map that the classifier takes
  std::int64_t hidden;
};

inline constexpr VggShape kPublishedVgg{.width = 64, .pooled = 7, .hidden = 4096};

/// VGG16 (Simonyan and Zisserman, 2015) for 32×32 images, with torchvision's names and initialisation.
class Vgg16 : public torch::nn::Module {
 public:
  Vgg16(const VggShape& shape, std::int64_t classes, bool batch_norm);

  at::Tensor forward(const at::Tensor& images, Context& context);

 private:
  at::Tensor dense(std::size_t layer, const at::Tensor& x, Context& context) const;

  std::int64_t pooled_;
  torch::nn::Sequential features_;
  std::vector<torch::nn::Linear> classifier_;
};

}  // namespace lockstep
