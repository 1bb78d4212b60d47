#include "scenarios/vgg.hpp"

#include <torch/nn/init.h>
#include <torch/nn/modules.h>

#include <cmath>

#include "scenarios/classifier.hpp"

namespace lockstep {

namespace nn = torch::nn;

Vgg16::Vgg16(const VggShape& shape, std::int64_t classes, bool batch_norm) : pooled_(shape.pooled) {
  std::int64_t channels = 3;
  for (const auto& [factor, convolutions] : {std::pair{1, 2}, {2, 2}, {4, 3}, {8, 3}, {8, 3}}) {
    for (int i = 0; i < convolutions; ++i) {
      nn::Conv2d convolution(nn::Conv2dOptions(channels, factor * shape.width, 3).padding(1));
      nn::init::kaiming_normal_(convolution->weight, 0, torch::kFanOut, torch::kReLU);
      nn::init::zeros_(convolution->bias);
      channels = factor * shape.width;
      features_->push_back(convolution);
      if (batch_norm) features_->push_back(nn::BatchNorm2d(channels));
      features_->push_back(nn::ReLU(nn::ReLUOptions(true)));
    }
    features_->push_back(nn::MaxPool2d(2));
  }
  register_module("features", features_);

  const auto head = register_module("classifier", std::make_shared<nn::Module>());
  std::int64_t inputs = channels * pooled_ * pooled_;
  for (const auto& [name, outputs] : {std::pair{"0", shape.hidden}, {"3", shape.hidden}, {"6", classes}}) {
    classifier_.push_back(head->register_module(name, nn::Linear(inputs, outputs)));
    // 0.01 at the published 4,096 units, and the same gain at any other number.
    nn::init::normal_(classifier_.back()->weight, 0, 0.01 * std::sqrt(4096.0 / static_cast<double>(shape.hidden)));
    nn::init::zeros_(classifier_.back()->bias);
    inputs = outputs;
  }
}

at::Tensor Vgg16::forward(const at::Tensor& images, Context& context) {
  // Adaptive pooling from one pixel repeats it. Written so, it has a deterministic backward pass on CUDA too.
  at::Tensor x =
      context.region(images, [this](const at::Tensor& input, Context&) { return features_->forward(input); });
  x = context.region(x.expand({-1, -1, pooled_, pooled_}).flatten(1), [this](const at::Tensor& input, Context& inner) {
    const at::Tensor hidden = inner.dropout(dense(0, input, inner).relu(), 0.5);
    return inner.dropout(dense(1, hidden, inner).relu(), 0.5);
  });
  return dense(2, x, context);
}

at::Tensor Vgg16::dense(std::size_t layer, const at::Tensor& x, Context& context) const {
  return context.linear(x, classifier_[layer]->weight, classifier_[layer]->bias);
}

namespace {

template <bool kBatchNorm>
Scenario<Vgg16> vgg16(Size size) {
  // At a narrow width, 49 copies of each feature make the first dense layer die within a few steps.
  const VggShape shape = size == Size::Full ? kPublishedVgg : VggShape{.width = 6, .pooled = 1, .hidden = 64};
  return classifier<Vgg16>([shape] { return std::make_shared<Vgg16>(shape, 10, kBatchNorm); },
                           {.noise = true, .batch_norm = kBatchNorm});
}

const bool kHasVgg = register_scenario("vgg16", vgg16<false>) && register_scenario("vgg16-bn", vgg16<true>);

}  // namespace
}  // namespace lockstep
