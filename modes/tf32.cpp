// The `tf32` mode: matrix products and convolutions round their float32 operands to ten bits on the tensor cores.

#include "harness/torch/gpu/tf32.hpp"

#include "harness/torch/train/registry.hpp"

namespace lockstep {
namespace {

void install_tf32(Loop& loop) {
  loop.differentiate.wrap([](const auto& differentiate, const MicroBatch& micro_batch) {
    const gpu::Tf32 tensor_cores(true);
    return differentiate(micro_batch);
  });
}

const bool kHasTf32 = add_mode({.name = "tf32",
                                .reach = Reach::Process,
                                .replaces = {kFormatOfThePasses},
                                .needs_gpu = true,
                                .declare = [](TrainingConfig& config) { config.arithmetic = Precision::Tf32; },
                                .install = install_tf32});

}  // namespace
}  // namespace lockstep
