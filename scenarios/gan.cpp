// A small DCGAN (Radford and others, 2016), whose two optimizers take turns.
#include <lockstep/lockstep.hpp>

namespace lockstep {
namespace {

constexpr std::int64_t kLatent = 16;

struct Gan : torch::nn::Module {
  explicit Gan(std::int64_t width) {
    namespace nn = torch::nn;
    const auto up = [](std::int64_t from, std::int64_t to, std::int64_t stride, std::int64_t padding) {
      return nn::ConvTranspose2d(nn::ConvTranspose2dOptions(from, to, 4).stride(stride).padding(padding));
    };
    const auto down = [](std::int64_t from, std::int64_t to, std::int64_t stride, std::int64_t padding) {
      return nn::Conv2d(nn::Conv2dOptions(from, to, 4).stride(stride).padding(padding));
    };
    const auto leaky = [] { return nn::LeakyReLU(nn::LeakyReLUOptions().negative_slope(0.2)); };
    generator =
        register_module("generator", nn::Sequential(up(kLatent, 2 * width, 1, 0), nn::BatchNorm2d(2 * width),
                                                    nn::ReLU(), up(2 * width, width, 2, 1), nn::BatchNorm2d(width),
                                                    nn::ReLU(), up(width, 3, 4, 0), nn::Tanh()));
    discriminator =
        register_module("discriminator", nn::Sequential(down(3, width, 4, 0), leaky(), down(width, 2 * width, 2, 1),
                                                        nn::BatchNorm2d(2 * width), leaky(), down(2 * width, 1, 1, 0),
                                                        nn::Flatten(nn::FlattenOptions().start_dim(0))));
  }

  torch::nn::Sequential generator{nullptr};
  torch::nn::Sequential discriminator{nullptr};
};

Loss adversarial_loss(Gan& gan, const Batch& batch, Context& context) {
  const at::Tensor fake = gan.generator->forward(context.normal({kLatent, 1, 1}));
  if (context.turn() == 1) return {at::softplus(-gan.discriminator->forward(fake)), {{"fake", fake}}};
  const at::Tensor on_real = gan.discriminator->forward(batch["image"]);
  const at::Tensor on_fake = gan.discriminator->forward(fake.detach());
  return {at::softplus(-on_real) + at::softplus(on_fake), {{"fake", fake}}};
}

Scenario<Gan> gan(Size size) {
  const Adam adam{.lr = 2e-4, .beta1 = 0.5};
  return {
      .model = [size] { return std::make_shared<Gan>(size == Size::Full ? 128 : 8); },
      .batch = [](Draw& draw) { return Batch{{"image", draw.images().pixels.to(draw.dtype()) / 127.5 - 1}}; },
      .loss = adversarial_loss,
      .recipe = {.turns = {{.trains = {"discriminator."}, .optimizer = adam},
                           {.trains = {"generator."}, .optimizer = adam}}},
      .has = {.images = true, .noise = true},
  };
}

const bool kHasGan = register_scenario("gan", gan);

}  // namespace
}  // namespace lockstep
