#include "scenarios/resnet.hpp"

#include <torch/nn/init.h>

#include "scenarios/classifier.hpp"

namespace lockstep {
namespace {

namespace nn = torch::nn;

constexpr std::int64_t kExpansion = 4;

nn::Conv2d convolution(std::int64_t inputs, std::int64_t outputs, std::int64_t kernel, std::int64_t stride = 1) {
  nn::Conv2d layer(nn::Conv2dOptions(inputs, outputs, kernel).stride(stride).padding(kernel / 2).bias(false));
  nn::init::kaiming_normal_(layer->weight, 0, torch::kFanOut, torch::kReLU);
  return layer;
}

class Bottleneck : public nn::Module {
 public:
  Bottleneck(std::int64_t inputs, std::int64_t width, std::int64_t stride)
      : conv1_(register_module("conv1", convolution(inputs, width, 1))),
        bn1_(register_module("bn1", nn::BatchNorm2d(width))),
        conv2_(register_module("conv2", convolution(width, width, 3, stride))),
        bn2_(register_module("bn2", nn::BatchNorm2d(width))),
        conv3_(register_module("conv3", convolution(width, width * kExpansion, 1))),
        bn3_(register_module("bn3", nn::BatchNorm2d(width * kExpansion))) {
    if (stride == 1 && inputs == width * kExpansion) return;
    downsample_ = register_module("downsample", nn::Sequential(convolution(inputs, width * kExpansion, 1, stride),
                                                               nn::BatchNorm2d(width * kExpansion)));
  }

  at::Tensor forward(const at::Tensor& x) {
    at::Tensor y = bn1_(conv1_(x)).relu_();
    y = bn2_(conv2_(y)).relu_();
    y = bn3_(conv3_(y));
    return (y + (downsample_ ? downsample_->forward(x) : x)).relu_();
  }

 private:
  nn::Conv2d conv1_;
  nn::BatchNorm2d bn1_;
  nn::Conv2d conv2_;
  nn::BatchNorm2d bn2_;
  nn::Conv2d conv3_;
  nn::BatchNorm2d bn3_;
  nn::Sequential downsample_{nullptr};
};

Scenario<ResNet50> resnet50(Size size) {
  return classifier<ResNet50>([size] { return std::make_shared<ResNet50>(size == Size::Full ? 64 : 6, 10); },
                              {.batch_norm = true});
}

const bool kHasResnet = register_scenario("resnet50", resnet50);

}  // namespace

ResNet50::ResNet50(std::int64_t width, std::int64_t classes)
    : conv1_(register_module("conv1", convolution(3, width, 7, 2))),
      bn1_(register_module("bn1", nn::BatchNorm2d(width))) {
  std::int64_t channels = width;
  for (const int blocks : {3, 4, 6, 3}) {
    nn::Sequential layer;
    for (int block = 0; block < blocks; ++block) {
      layer->push_back(std::make_shared<Bottleneck>(channels, width, block == 0 && !layers_.empty() ? 2 : 1));
      channels = width * kExpansion;
    }
    layers_.push_back(register_module("layer" + std::to_string(layers_.size() + 1), layer));
    width *= 2;
  }
  fc_ = register_module("fc", nn::Linear(channels, classes));
}

at::Tensor ResNet50::forward(const at::Tensor& images, Context& context) {
  at::Tensor x = at::max_pool2d(bn1_(conv1_(images)).relu_(), 3, 2, 1);
  for (nn::Sequential& layer : layers_) {
    x = context.region(x, [&layer](const at::Tensor& input, Context&) { return layer->forward(input); });
  }
  return context.linear(x.mean({2, 3}), fc_->weight, fc_->bias);
}

}  // namespace lockstep
