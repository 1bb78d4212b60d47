#include "scenarios/transformer.hpp"

#include <torch/nn/init.h>

#include <algorithm>
#include <cmath>
#include <lockstep/scenario.hpp>

namespace lockstep {

namespace nn = torch::nn;

constexpr double kDropout = 0.1;

at::Tensor rotate(const at::Tensor& x, const at::Tensor& positions) {
  const std::int64_t pairs = x.size(3) / 2;
  // Sixteen bits cannot tell late positions apart.
  const at::ScalarType wide = at::promote_types(x.scalar_type(), at::kFloat);
  const at::Tensor frequencies = at::pow(10'000, -at::arange(pairs, x.options().dtype(wide)) / pairs);
  const at::Tensor angles = positions.unsqueeze(1).unsqueeze(3) * frequencies;
  const std::vector<at::Tensor> halves = x.chunk(2, 3);
  const at::Tensor cos = angles.cos();
  const at::Tensor sin = angles.sin();
  return at::cat({halves[0] * cos - halves[1] * sin, halves[0] * sin + halves[1] * cos}, 3).to(x.scalar_type());
}

class Transformer::Block : public nn::Module {
 public:
  explicit Block(const TransformerShape& shape)
      : heads_(shape.heads),
        attention_norm_(register_module("attention_norm", nn::LayerNorm(std::vector{shape.width}))),
        qkv_(register_module("qkv", nn::Linear(shape.width, 3 * shape.width))),
        out_(register_module("out", nn::Linear(shape.width, shape.width))),
        mlp_norm_(register_module("mlp_norm", nn::LayerNorm(std::vector{shape.width}))),
        up_(register_module("up", nn::Linear(shape.width, 4 * shape.width))),
        down_(register_module("down", nn::Linear(4 * shape.width, shape.width))) {
    // Scores of unit variance, so that attention depends on the positions from the first step.
    nn::init::normal_(qkv_->weight, 0, 1 / std::sqrt(static_cast<double>(shape.width)));
  }

  at::Tensor forward(const at::Tensor& input, const at::Tensor& positions, Context& context) {
    const auto dense = [&](const nn::Linear& layer, const at::Tensor& x) {
      return context.linear(x, layer->weight, layer->bias);
    };
    const std::vector<at::Tensor> qkv =
        dense(qkv_, attention_norm_(input)).unflatten(2, {3, heads_, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const at::Tensor attended = context.causal_attention(rotate(qkv[0], positions), rotate(qkv[1], positions), qkv[2]);
    const at::Tensor x = input + context.dropout(dense(out_, attended.transpose(1, 2).flatten(2)), kDropout);
    return x + context.dropout(dense(down_, at::gelu(dense(up_, mlp_norm_(x)))), kDropout);
  }

 private:
  std::int64_t heads_;
  nn::LayerNorm attention_norm_;
  nn::Linear qkv_;
  nn::Linear out_;
  nn::LayerNorm mlp_norm_;
  nn::Linear up_;
  nn::Linear down_;
};

Transformer::Transformer(const TransformerShape& shape)
    : embedding_(register_module("embedding", nn::Embedding(shape.vocabulary, shape.width))) {
  nn::init::normal_(embedding_->weight, 0, 1 / std::sqrt(static_cast<double>(shape.width)));
  auto list = register_module("blocks", nn::ModuleList());
  for (std::int64_t layer = 0; layer < shape.layers; ++layer) {
    blocks_.push_back(std::make_shared<Block>(shape));
    list->push_back(blocks_.back());
  }
  norm_ = register_module("norm", nn::LayerNorm(std::vector{shape.width}));
}

at::Tensor Transformer::forward(const at::Tensor& tokens, const at::Tensor& positions, Context& context) {
  at::Tensor x = embedding_(tokens);
  for (const auto& block : blocks_) {
    x = context.region(x, [block, positions](const at::Tensor& input, Context& inner) {
      return block->forward(input, positions, inner);
    });
  }
  return at::linear(norm_(x), embedding_->weight);
}

namespace {

constexpr std::int64_t kPadding = -100;  // the target that cross-entropy ignores

/// Sequences that count in steps of 1 to 3, of unequal lengths, each cut from somewhere in a long document.
Batch draw_batch(Draw& draw, const TransformerShape& shape) {
  const at::Tensor places = at::arange(shape.length, at::kLong);
  const at::Tensor stride = draw.integers(3, {1}) + 1;
  const at::Tensor tokens = draw.integers(shape.vocabulary, {1}) + stride * places;
  const at::Tensor padded = places > draw.integers(shape.length, {1});
  return {{"tokens", tokens.remainder(shape.vocabulary).masked_fill(padded, 0)},
          {"positions", draw.integers(8192, {1}) + places},
          {"targets", (tokens + stride).remainder(shape.vocabulary).masked_fill(padded, kPadding)}};
}

Loss next_token_loss(Transformer& model, const Batch& batch, Context& context) {
  const at::Tensor logits = model.forward(batch["tokens"], batch["positions"], context);
  const at::Tensor each =
      at::cross_entropy_loss(logits.flatten(0, 1), batch["targets"].flatten(), {}, at::Reduction::None, kPadding);
  return {.per_sample = each.view({logits.size(0), -1}).sum(1), .outputs = {{"logits", logits}}};
}

Scenario<Transformer> transformer(Size size) {
  const bool full = size == Size::Full;
  const TransformerShape shape =
      full ? TransformerShape{.vocabulary = 8192, .length = 256, .width = 512, .heads = 8, .layers = 6}
           : TransformerShape{.vocabulary = 32, .length = 16, .width = 32, .heads = 2, .layers = 2};
  const double warm_up = full ? 200 : 10;
  return {
      .model = [=] { return std::make_shared<Transformer>(shape); },
      .batch = [=](Draw& draw) { return draw_batch(draw, shape); },
      .loss = next_token_loss,
      .weight = [](const Batch& batch) { return (batch["targets"] != kPadding).sum().item<double>(); },
      .recipe = {.optimizer = Adam{.lr = full ? 6e-4 : 1e-2, .beta2 = 0.95, .weight_decay = 0.1, .decoupled = true},
                 .exempt_from_decay =
                     [](const std::string& name) { return name.ends_with("bias") || name.ends_with("norm.weight"); },
                 .schedule =
                     [=](std::int64_t step) {
                       const double progress = static_cast<double>(step + 1) / warm_up;
                       return std::min(progress, 1 / std::sqrt(progress));
                     },
                 .clip_norm = 0.5,
                 .ema_decay = 0.99},
      .has = {.noise = true, .regions = true, .attention = true, .linear = true},
  };
}

const bool kHasTransformer = register_scenario("transformer", transformer);

}  // namespace
}  // namespace lockstep
