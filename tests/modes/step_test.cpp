// A mode that quietly did nothing would pass every check. These make sure that each does what its name says.

#include <gtest/gtest.h>

#include <map>

#include "harness/torch/run/case.hpp"
#include "harness/torch/train/operator_watch.hpp"

namespace lockstep {
namespace {

/// How often one step calls each operator.
std::map<std::string, int> operators_of(const std::string& name) {
  const Case chosen = Case::make(name);
  const auto trainer = chosen.candidate(chosen.config);
  std::map<std::string, int> calls;
  const OperatorWatch watch([&](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    ++calls[op.schema().name()];
    op.callBoxed(stack);
  });
  trainer->train(1);
  return calls;
}

TEST(Modes, CheckpointAndAccumulateRunEachBlockTwice) {
  EXPECT_EQ(operators_of("transformer/reference")["aten::gelu"], 2);
  EXPECT_EQ(operators_of("transformer/checkpoint")["aten::gelu"], 4);
  EXPECT_EQ(operators_of("transformer/accumulate")["aten::gelu"], 4);
}

TEST(Modes, FusedOnesCallTheFusedKernels) {
  EXPECT_EQ(operators_of("transformer/fused-attention")["aten::scaled_dot_product_attention"], 2);
  EXPECT_EQ(operators_of("transformer/fused-optimizer")["aten::_fused_adamw_"], 2);
  EXPECT_EQ(operators_of("vgg16/fused-optimizer")["aten::_fused_sgd_"], 1);
}

TEST(Modes, ChannelsLastChangesTheLayout) {
  const Case chosen = Case::make("vgg16/channels-last");
  EXPECT_EQ(chosen.candidate(chosen.config)->step()["grad/features.2.weight"].stride(1), 1);
}

}  // namespace
}  // namespace lockstep
