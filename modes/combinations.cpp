// Any modes that fit each other can be combined by name. These are the combinations that run by default.

#include "harness/torch/train/registry.hpp"

namespace lockstep {
namespace {

const bool kHasCombinations = add_combinations({
    "resnet50/ddp+amp-bf16+accumulate",
    "transformer/sharded-optimizer+amp-fp16+fused-optimizer",
    "transformer/tensor-parallel+amp-bf16+checkpoint",
    "transformer/ddp+fused-optimizer+resume",
    "transformer/fsdp+tensor-parallel",
    "transformer/fsdp+ddp+amp-fp16+accumulate+checkpoint+resume",
    "transformer/pipeline+ddp+amp-bf16",
    "transformer/pipeline+tensor-parallel+accumulate+checkpoint+resume",
    "transformer/sharded-optimizer+accumulate+checkpoint+fused-attention",
    "vgg16-bn/ddp-sync-bn+checkpoint",
    "vgg16/data-parallel+channels-last+fused-optimizer",
});

}  // namespace
}  // namespace lockstep
