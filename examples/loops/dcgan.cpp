// dcgan [plain|fast|broken]: `fast` runs in bfloat16 and keeps only a mask for LeakyReLU's backward pass. `broken` is
// the same, with the wrong slope there.
#include <ATen/autocast_mode.h>
#include <torch/torch.h>

#include <iostream>
#include <lockstep/recorder.hpp>

namespace nn = torch::nn;

namespace {

/// Without AVX-512, LibTorch adds up a convolution's weight gradient over the batch in bfloat16. That alone is off by
/// 0.5% here, and by 1% with 64 samples, where the resolution is 0.06.
constexpr int kBatch = 16;

struct LeanLeakyRelu : torch::autograd::Function<LeanLeakyRelu> {
  static torch::Tensor forward(torch::autograd::AutogradContext* node, const torch::Tensor& x, double backward_slope) {
    node->saved_data["positive"] = x > 0;
    node->saved_data["slope"] = backward_slope;
    return torch::leaky_relu(x, 0.2);
  }
  static torch::autograd::tensor_list backward(torch::autograd::AutogradContext* node,
                                               torch::autograd::tensor_list incoming) {
    const torch::Tensor positive = node->saved_data["positive"].toTensor();
    return {torch::where(positive, incoming[0], incoming[0] * node->saved_data["slope"].toDouble()), {}};
  }
};

nn::Sequential make_generator() {
  const auto up = [](int from, int to, int stride, int padding) {
    return nn::ConvTranspose2d(nn::ConvTranspose2dOptions(from, to, 4).stride(stride).padding(padding).bias(false));
  };
  return nn::Sequential(up(32, 64, 1, 0), nn::BatchNorm2d(64), nn::ReLU(), up(64, 32, 2, 1), nn::BatchNorm2d(32),
                        nn::ReLU(), up(32, 1, 2, 1), nn::Tanh());
}

nn::Sequential make_discriminator(const std::string& variant) {
  const auto down = [](int from, int to, int stride, int padding) {
    return nn::Conv2d(nn::Conv2dOptions(from, to, 4).stride(stride).padding(padding).bias(false));
  };
  const auto leaky = [&](double backward_slope) {
    return nn::Functional([=](const torch::Tensor& x) {
      return variant == "plain" ? torch::leaky_relu(x, 0.2) : LeanLeakyRelu::apply(x, backward_slope);
    });
  };
  return nn::Sequential(down(1, 32, 2, 1), leaky(0.2), down(32, 64, 2, 1), nn::BatchNorm2d(64),
                        leaky(variant == "broken" ? 0.02 : 0.2), down(64, 1, 1, 0));
}

torch::Tensor judged_as(const torch::Tensor& logits, double label) {
  return torch::binary_cross_entropy_with_logits(logits, torch::full_like(logits, label));
}

}  // namespace

int main(int argc, char** argv) {
  const std::string variant = argc > 1 ? argv[1] : "plain";
  torch::manual_seed(0);
  const torch::Tensor images = torch::upsample_bilinear2d(torch::randn({512, 1, 4, 4}), {16, 16}, false).tanh();
  nn::Sequential generator = make_generator();
  nn::Sequential discriminator = make_discriminator(variant);
  const auto adam = torch::optim::AdamOptions(2e-4).betas({0.5, 0.999});
  torch::optim::Adam generator_optimizer(generator->parameters(), adam);
  torch::optim::Adam discriminator_optimizer(discriminator->parameters(), adam);
  lockstep::Recorder recorder({{"generator", *generator}, {"discriminator", *discriminator}},
                              {generator_optimizer, discriminator_optimizer});

  const auto run = [&](nn::Sequential& network, const torch::Tensor& x) {
    at::autocast::set_autocast_enabled(at::kCPU, variant != "plain");
    const torch::Tensor y = network->forward(x);
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
    return y.to(torch::kFloat);
  };
  for (int step = 0; step < 100; ++step) {
    const torch::Tensor real = images.index_select(0, torch::randint(512, {kBatch}));
    const torch::Tensor fake = run(generator, torch::randn({kBatch, 32, 1, 1}));
    discriminator->zero_grad();
    judged_as(run(discriminator, real), 1).backward();
    judged_as(run(discriminator, fake.detach()), 0).backward();
    recorder.step(discriminator_optimizer);

    generator->zero_grad();
    const torch::Tensor loss = judged_as(run(discriminator, fake), 1);
    loss.backward();
    recorder.step(generator_optimizer);
    if (step % 20 == 0) std::cout << step << ": " << loss.item<float>() << "\n";
  }
}
