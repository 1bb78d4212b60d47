// The parts of the GPU code that a CPU can stand in for. None of this runs CUDA.

#include <gtest/gtest.h>

#include "harness/torch/cli/ctest_gpus.hpp"
#include "harness/torch/gpu/links.hpp"
#include "harness/torch/train/interceptor.hpp"
#include "modes/cuda_graph.hpp"
#include "tests/run/checks.hpp"

namespace lockstep {
namespace {

TEST(Links, ACopyThatLosesOneElementIsFound) {
  const std::vector<at::Device> devices(3, at::kCPU);
  EXPECT_NO_THROW(gpu::prove_copies(devices));
  int copies = 0;
  const auto last_is_bad = [&](const at::Tensor& tensor, at::Device) {
    at::Tensor copy = tensor.clone();
    if (++copies == 6) copy[-1] = 0;
    return copy;
  };
  EXPECT_THROW(gpu::prove_copies(devices, last_is_bad), std::runtime_error);
}

TEST(CtestGpus, AreCountedAmongThoseThatWereVisible) {
  setenv("CUDA_VISIBLE_DEVICES", "4,GPU-abc,7", 1);
  setenv("CTEST_RESOURCE_GROUP_COUNT", "2", 1);
  setenv("CTEST_RESOURCE_GROUP_0_GPUS", "id:2,slots:4", 1);
  setenv("CTEST_RESOURCE_GROUP_1_GPUS", "id:1,slots:4", 1);
  take_gpus_from_ctest();
  take_gpus_from_ctest();  // as a rank does, which inherits the result
  EXPECT_STREQ(std::getenv("CUDA_VISIBLE_DEVICES"), "7,GPU-abc");
}

TEST(CudaGraph, FeedsItsRecordingAfreshAndUndoesItsWarmUp) {
  const auto rerun_for_replay = [](Loop& loop) {
    loop.part<CudaGraph>().capture = [](const CudaGraph::Work& warm_up, const CudaGraph::Work& work) {
      warm_up();
      return work;
    };
  };
  const TrainingConfig config = Case::make("vgg16-bn/cuda-graph", {.batch = 8, .device = "cpu"}).config;
  EXPECT_EQ(check_changed(config, rerun_for_replay, 4).verdict, Verdict::Identical);
}

/// Rounds the float32 operands of convolutions and dense layers in the forward pass, as `coarse` would.
std::function<void(Loop&)> round_operands_to(at::ScalarType coarse) {
  return [coarse](Loop& loop) {
    loop.forward.wrap([coarse](const auto& forward, const MicroBatch& micro_batch) {
      const Interceptor round([&](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
        const bool product = op.schema().name() == "aten::conv2d" || op.schema().name() == "aten::addmm";
        for (c10::IValue& operand : stack) {
          if (!product || !operand.isTensor() || operand.toTensor().scalar_type() != at::kFloat) continue;
          const at::Tensor exact = operand.toTensor();
          operand = exact + (exact.to(coarse).to(at::kFloat) - exact).detach();
        }
        op.callBoxed(stack);
      });
      return forward(micro_batch);
    });
  };
}

TEST(Tf32, TenBitProductsPassAtTheResolutionOfTheirOwnCheck) {
  for (const char* name : {"vgg16/tf32", "resnet50/tf32", "flow/tf32"}) {
    const CaseResult result = check_changed(Case::make(name, {.device = "cpu"}).config, round_operands_to(at::kHalf));
    ASSERT_EQ(outcome_of(result), "pass") << name;
    EXPECT_GT(result.checks[1].worst_gap, 1e-5);
    EXPECT_EQ(result.resolution, result.checks.back().resolution);
    EXPECT_EQ(result.working.value().precision, Precision::Tf32);
  }
}

TEST(Tf32, TwoBitProductsDiverge) {
  const TrainingConfig config = Case::make("vgg16/tf32", {.device = "cpu"}).config;
  EXPECT_EQ(outcome_of(check_changed(config, round_operands_to(at::kFloat8_e5m2))),
            "forward-differs at step 0 in output/logits");
}

}  // namespace
}  // namespace lockstep
