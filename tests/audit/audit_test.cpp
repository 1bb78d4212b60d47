#include "harness/torch/audit/audit.hpp"

#include <gtest/gtest.h>

#include "harness/torch/audit/rerun.hpp"
#include "harness/torch/train/operator_watch.hpp"
#include "tests/paths.hpp"
#include "tests/run/checks.hpp"
#include "tests/scratch_folder.hpp"

namespace lockstep {
namespace {

using Spoil = std::function<void(const std::vector<c10::IValue>& after, torch::jit::Stack& returned)>;

/// The largest share of its bound that any kernel under `work` takes, once `spoil` has changed its results.
double share_of_bound(const std::function<void()>& work, const Spoil& spoil = nullptr) {
  double worst = -1;
  const OperatorWatch watch(
      [&](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
        if (!rounds(op, stack)) return op.callBoxed(stack);
        const Call call{.op = op, .arguments = copies_of(stack)};
        const std::vector<c10::IValue> after = stack;
        op.callBoxed(stack);
        if (spoil) spoil(after, stack);
        const Accuracy accuracy = rerun(call, after, stack).value();
        worst = std::max(worst, accuracy.error / accuracy.bound);
      },
      OperatorWatch::Depth::Kernels);
  work();
  return worst;
}

at::Tensor normal(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat) {
  return at::randn(shape, at::detail::createCPUGenerator(shape.size())).to(dtype);
}

TEST(Audit, AllowsWhatCorrectKernelsDoAtTheirHardest) {
  const at::Tensor tiny = normal({100}).abs() * 1e-20;
  const at::Tensor cancelling = at::cat({normal({5000}), -normal({5000}).flip(0)});
  const at::Tensor million = normal({1'000'000});
  const at::Tensor peaked = at::cat({at::ones({8}), at::full({1'000'000}, 2e-4)});  // each square is absorbed
  const at::Tensor tenth = at::full({4}, 0.1, at::kBFloat16);
  const at::Tensor masked = normal({4, 4}).masked_fill(at::eye(4) > 0, -INFINITY);
  const at::Tensor large = at::full({4}, 300, at::kHalf);
  const at::Tensor narrow = normal({64, 64}, at::kBFloat16);
  for (const std::function<void()>& work : std::vector<std::function<void()>>{
           [&] { tiny.sqrt(); }, [&] { tiny.square(); }, [&] { cancelling.sum(); }, [&] { million.norm(); },
           [&] { at::_foreach_norm({tiny, peaked}); }, [&] { tenth.gt(0.1); }, [&] { masked.log_softmax(1); },
           [&] { large.mul(large); }, [&] { narrow.mm(narrow); }, [&] { tenth.argmax(); }}) {
    const double share = share_of_bound(work);
    EXPECT_GE(share, 0);
    EXPECT_LE(share, 1);
  }
}

TEST(Audit, CatchesASmallErrorInAResult) {
  const auto scale_by = [](double factor) {
    return [factor](const auto&, torch::jit::Stack& returned) { returned[0].toTensor().mul_(factor); };
  };
  const at::Tensor x = normal({32, 32});
  const at::Tensor narrow = x.to(at::kBFloat16);
  EXPECT_GT(share_of_bound([&] { x.mm(x); }, scale_by(1 + 2e-5)), 1);
  EXPECT_GT(share_of_bound([&] { narrow.tanh(); }, scale_by(1.03)), 1);
  EXPECT_GT(share_of_bound([&] { x.exp(); }, scale_by(INFINITY)), 1);
}

TEST(Audit, JudgesWhatAKernelChangesWithoutSaying) {
  const at::Tensor x = normal({8, 3});
  const at::Tensor mean = at::zeros({3});
  const at::Tensor variance = at::ones({3});
  const auto normalise = [&] { at::native_batch_norm(x, {}, {}, mean, variance, true, 0.1, 1e-5); };
  EXPECT_LE(share_of_bound(normalise), 1);
  EXPECT_GT(share_of_bound(normalise, [](const auto& after, auto&) { after[3].toTensor().zero_(); }), 1);
}

TEST(Audit, JudgesIndicesByWhatTheySelect) {
  const at::Tensor tied = at::tensor({1.F, 5.F, 5.F, 2.F});
  const auto pick = [](int index) {
    return [index](const auto&, torch::jit::Stack& returned) { returned[1].toTensor().fill_(index); };
  };
  EXPECT_LE(share_of_bound([&] { tied.max(0); }, pick(2)), 1);
  EXPECT_GT(share_of_bound([&] { tied.max(0); }, pick(3)), 1);
  const at::Tensor image = tied.view({1, 1, 2, 2});
  EXPECT_LE(share_of_bound([&] { at::max_pool2d_with_indices(image, 2); }, pick(2)), 1);
  EXPECT_GT(share_of_bound([&] { at::max_pool2d_with_indices(image, 2); }, pick(0)), 1);
}

TEST(Audit, SeesTheKernelsBelowAutocastAndVmap) {
  const auto kernels_of = [](const std::string& name) {
    const Case chosen = Case::make(name);
    const auto trainer = chosen.candidate(chosen.config);
    std::string all;
    const OperatorWatch watch(
        [&](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
          all += signature_of(op, torch::jit::last(stack, op.schema().arguments().size())) + "\n";
          op.callBoxed(stack);
        },
        OperatorWatch::Depth::Kernels);
    trainer->train(1);
    return all;
  };
  EXPECT_SAYS(kernels_of("ensemble/amp-bf16"), "aten::addmm(bfloat16[1], bfloat16[32, 2], bfloat16[2, 1])");
  EXPECT_SAYS(kernels_of("ensemble/vmap"), "aten::sigmoid(float32[8, 32, 1])");
}

TEST(Audit, ASavedCallKeepsItsListsAndOptions) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", "");
  const std::vector<std::int64_t> ones{1, 1};
  const Call call{.op = op,
                  .arguments = {normal({2, 3, 5, 5}), normal({4, 3, 3, 3}), at::Tensor(), ones, ones, ones, false,
                                std::vector<std::int64_t>{0, 0}, 1}};
  const std::filesystem::path file = call.save();
  EXPECT_EQ(replay_call(file).verdict, Verdict::Equivalent);
  std::filesystem::remove(file);
}

TEST(Audit, ACallOfVersionOneStillReplays) {
  const Judgement result = replay_call(std::filesystem::path(kSourceFolder) / "tests/fixtures/call-v1.pt");
  ASSERT_EQ(result.verdict, Verdict::Diverged);
  EXPECT_EQ(result.finding->tensor, "kernel/lockstep_faults::vector_add_");
}

}  // namespace
}  // namespace lockstep
