// The `fused-attention` mode: one kernel for the whole of attention, which never stores the scores.

#include <ATen/ATen.h>

#include "harness/torch/train/registry.hpp"

namespace lockstep {
namespace {

void install_fused_attention(Loop& loop) {
  loop.overrides.causal_attention = [](const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
    return at::scaled_dot_product_attention(query, key, value, {}, /*dropout_p=*/0, /*is_causal=*/true);
  };
}

const bool kHasFusedAttention = add_mode({
    .name = "fused-attention",
    .features = {Feature::FusesAttention},
    .needs =
        [](const TrainingConfig& config) {
          return config.scenario.has.attention ? SkipReason() : "it has no attention (has.attention)";
        },
    .install = install_fused_attention,
});

}  // namespace
}  // namespace lockstep
