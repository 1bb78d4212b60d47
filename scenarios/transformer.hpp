#pragma once

#include <torch/nn/modules.h>

#include <lockstep/noise.hpp>

namespace lockstep {

struct TransformerShape {
  std::int64_t vocabulary;
  std::int64_t length;
  std::int64_t width;
  std::int64_t heads;
  std::int64_t layers;
};

/// Turns each pair of features by an angle that grows with the position (Su and others, 2021). `x` is samples × heads
/// × length × features, and `positions` is samples × length.
at::Tensor rotate(const at::Tensor& x, const at::Tensor& positions);

/// A causal language model with rotary positions, whose output layer is its embedding.
class Transformer : public torch::nn::Module {
 public:
  explicit Transformer(const TransformerShape& shape);

  /// The logits of the token after each.
  at::Tensor forward(const at::Tensor& tokens, const at::Tensor& positions, Context& context);

 private:
  class Block;

  torch::nn::Embedding embedding_;
  std::vector<std::shared_ptr<Block>> blocks_;
  torch::nn::LayerNorm norm_{nullptr};
};

}  // namespace lockstep
