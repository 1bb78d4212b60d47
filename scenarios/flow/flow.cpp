#include "scenarios/flow/flow.hpp"

#include <torch/nn/modules/container/modulelist.h>
#include <torch/types.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep::flow {

ResidualFlow::ResidualFlow(const Architecture& architecture) {
  std::int64_t channels = 3;
  std::int64_t side = architecture.side;
  chain_ = {logit(), act_norm(channels)};
  for (int scale = 0; scale < 3; ++scale) {
    if (scale > 0) {
      chain_.push_back(squeeze());
      channels *= 4;
      side /= 2;
    }
    for (std::int64_t block = 0; block < architecture.blocks_per_scale; ++block) {
      chain_.push_back(residual_block(
          {.channels = channels, .width = architecture.width, .side = side, .leading_activation = scale + block > 0}));
      chain_.push_back(act_norm(channels));
    }
  }
  chain_.push_back(flatten(channels, side));
  for (std::int64_t block = 0; block < architecture.dense_blocks; ++block) {
    chain_.push_back(
        residual_block({.channels = channels * side * side, .width = architecture.dense_width, .side = 0}));
    chain_.push_back(act_norm(channels * side * side));
  }

  auto blocks = register_module("blocks", torch::nn::ModuleList());
  for (const auto& transform : chain_) blocks->push_back(transform);
}

void ResidualFlow::initialize(at::Tensor x) {
  for (const auto& transform : chain_) x = transform->initialize(x);
}

Loss ResidualFlow::forward(at::Tensor x, Context& context) {
  at::Tensor log_determinant = at::zeros({x.size(0)}, x.options());
  for (const auto& transform : chain_) x = transform->forward(x, log_determinant, context);
  const auto dimensions = static_cast<double>(x.size(1));
  const at::Tensor log_prior = -0.5 * (x.square().sum(1) + dimensions * std::log(2 * std::numbers::pi));
  return {
      .per_sample = -(log_prior + log_determinant - dimensions * std::log(256.0)) / (dimensions * std::numbers::ln2),
      .outputs = {{"z", x}, {"log_determinant", log_determinant}}};
}

at::Tensor ResidualFlow::inverse(at::Tensor z) {
  std::for_each(chain_.rbegin(), chain_.rend(), [&](const auto& transform) { z = transform->inverse(z); });
  return z;
}

namespace {

/// Subsampled to `side`, flipped at random and dequantised.
Batch draw_batch(Draw& draw, std::int64_t side) {
  at::Tensor pixels = draw.images().pixels.to(draw.dtype());
  const std::int64_t stride = pixels.size(3) / side;
  pixels = pixels.slice(2, stride / 2, {}, stride).slice(3, stride / 2, {}, stride);
  pixels = at::where(draw.uniform({1, 1, 1}) < 0.5, pixels.flip(3), pixels);
  return {{"image", (pixels + draw.uniform({3, side, side})) / 256}};
}

Scenario<ResidualFlow> flow(Size size) {
  const bool full = size == Size::Full;
  const Architecture architecture = full ? kPublished : kSmall;
  const double warm_up = full ? 1000 : 10;
  return {
      .model = [=] { return std::make_shared<ResidualFlow>(architecture); },
      .batch = [=](Draw& draw) { return draw_batch(draw, architecture.side); },
      .loss = [](ResidualFlow& model, const Batch& batch,
                 Context& context) { return model.forward(batch["image"], context); },
      .recipe = {.optimizer = Adam{.lr = 1e-3, .beta2 = 0.99},
                 .schedule = [=](std::int64_t step) { return std::min(1.0, static_cast<double>(step + 1) / warm_up); },
                 .clip_norm = full ? 1 : 0.05,  // the narrow model's gradient would never reach 1
                 .ema_decay = 0.999},
      .initialize = [](ResidualFlow& model, const Batch& first) { model.initialize(first["image"]); },
      .after_update =
          [](ResidualFlow& model) {
            for (SpectralLayer* layer : spectral_layers(model)) layer->power_iterate();
          },
      .has = {.images = true, .noise = true, .inner_backward = true},
      .defaults = {.batch = full ? 64 : 24},
  };
}

const bool kHasFlow = register_scenario("flow", flow);

}  // namespace
}  // namespace lockstep::flow
