#pragma once

#include <lockstep/scenario.hpp>

#include "scenarios/flow/transforms.hpp"

namespace lockstep::flow {

struct Architecture {
  std::int64_t side;
  std::int64_t blocks_per_scale;
  std::int64_t width;
  std::int64_t dense_blocks;
  std::int64_t dense_width;
};

inline constexpr Architecture kPublished{
    .side = 32, .blocks_per_scale = 16, .width = 512, .dense_blocks = 4, .dense_width = 128};
inline constexpr Architecture kSmall{
    .side = 8, .blocks_per_scale = 1, .width = 16, .dense_blocks = 1, .dense_width = 16};

/// Residual Flows (Chen, Behrmann, Duvenaud and Jacobsen, 2019), for colour images with values in [0, 1).
class ResidualFlow : public torch::nn::Module {
 public:
  explicit ResidualFlow(const Architecture& architecture);

  void initialize(at::Tensor x);
  /// Bits a dimension, with the latent `z` and the `log_determinant` as outputs.
  Loss forward(at::Tensor x, Context& context);
  /// The images of these latents; of Gaussian ones, a sample.
  at::Tensor inverse(at::Tensor z);

 private:
  std::vector<std::shared_ptr<Transform>> chain_;
};

}  // namespace lockstep::flow
