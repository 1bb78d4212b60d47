// The `tf32` mode: matrix products and convolutions round their float32 operands to ten bits on the tensor cores.

#include "harness/gpu/tf32.hpp"

#include "harness/train/registry.hpp"

namespace lockstep {
namespace {

void install_tf32(Loop& loop) {
  loop.differentiate.wrap([](const auto& differentiate, const Piece& piece) {
    const gpu::Tf32 tensor_cores(true);
    return differentiate(piece);
  });
}

const bool kHasTf32 = add_mode({.name = "tf32",
                                .reach = Reach::Process,
                                .needs_gpu = true,
                                .declare = [](Job& job) { job.arithmetic = Precision::Tf32; },
                                .install = install_tf32});

}  // namespace
}  // namespace lockstep
