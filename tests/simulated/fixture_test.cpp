// The simulated GPU itself. The other tests are worth only as much as it refuses.

#include <ATen/CPUGeneratorImpl.h>

#include "harness/torch/gpu/gpu.hpp"
#include "tests/simulated/checks.hpp"

namespace lockstep {
namespace {

at::Tensor ones_on(at::Device device) { return at::ones({3}, at::TensorOptions(device)); }

std::function<void()> captured(const std::function<void()>& work) {
  return gpu::runtime().capture(kFirstGpu, [] {}, work);
}

TEST(SimulatedGpu, TakesOnlySingleNumbersAndIndicesFromTheCpu) {
  const at::Tensor x = ones_on(kSecondGpu);
  EXPECT_EQ((x * at::ones({})).device(), kSecondGpu);
  EXPECT_EQ(x.index({at::zeros({2}, at::kLong)}).device(), kSecondGpu);
  for (const auto& mix : std::vector<std::function<void()>>{
           [&] { x + ones_on(at::kCPU); },
           [&] { x + ones_on(kFirstGpu); },
           [&] { x + ones_on(kFirstGpu).sum(); },
           [&] { at::ones({}).add_(x.sum()); },
           [&] { at::stack({x.sum(), at::ones({})}); },
           [&] { x.index_select(0, at::zeros({2}, at::kLong)); },
           [&] { ones_on(at::kCPU).index({x.to(at::kLong)}); },
           [&] { at::_foreach_add_({x}, std::vector{ones_on(at::kCPU)}); },
       }) {
    EXPECT_SAYS(refusal_of(mix), "Expected all tensors to be on the same device");
  }
  EXPECT_SAYS(refusal_of([] { ones_on({at::kCUDA, 2}); }), "invalid device ordinal");
}

TEST(SimulatedGpu, FaultsWhenTheHostReadsItsMemory) {
  const volatile float* data = ones_on(kFirstGpu).data_ptr<float>();
  EXPECT_EXIT(std::_Exit(static_cast<int>(*data)), testing::KilledBySignal(SIGSEGV), "");
}

TEST(SimulatedGpu, HasAGeneratorForEachDevice) {
  const auto state_of = [](at::Device device) { return at::globalContext().defaultGenerator(device).get_state(); };
  const at::Tensor of_cpu = state_of(at::kCPU);
  const at::Tensor of_first = state_of(kFirstGpu);
  for (const auto& draw : std::vector<std::function<void()>>{[] { at::randn({4}, kSecondGpu); },
                                                             [] { at::dropout(ones_on(kSecondGpu), 0.5, true); }}) {
    const at::Tensor of_second = state_of(kSecondGpu);
    draw();
    EXPECT_FALSE(state_of(kSecondGpu).equal(of_second));
  }
  EXPECT_TRUE(state_of(at::kCPU).equal(of_cpu));
  EXPECT_TRUE(state_of(kFirstGpu).equal(of_first));
  EXPECT_SAYS(refusal_of([] { ones_on(kFirstGpu).normal_(0, 1, at::detail::createCPUGenerator(1)); }),
              "Expected a 'cuda' device type for generator");
}

TEST(SimulatedGpu, CountsTheMemoryOfEachDevice) {
  const gpu::Runtime& runtime = gpu::runtime();
  const std::int64_t before = runtime.allocated(kSecondGpu);
  const std::int64_t elsewhere = runtime.allocated(kFirstGpu);
  runtime.reset_peak(kSecondGpu);
  const at::Tensor kept = at::zeros({100}, kSecondGpu).resize_({1000}).add(1).view({10, 100});
  EXPECT_EQ(runtime.allocated(kSecondGpu) - before, 4000);
  EXPECT_EQ(runtime.peak(kSecondGpu) - before, 8000);
  EXPECT_EQ(runtime.allocated(kFirstGpu), elsewhere);
}

TEST(SimulatedGpu, RecordsAGraphWithoutRunningItAndFreezesItsNumbers) {
  const at::Tensor sum = ones_on(kFirstGpu);
  const at::Tensor on_cpu = at::ones({});
  const at::Tensor on_gpu = on_cpu.to(kFirstGpu);
  at::Tensor twice;
  const auto replay = captured([&] { twice = sum.add_(on_cpu).add_(on_gpu) * 2; });
  EXPECT_EQ(sum[0].item<float>(), 1);
  EXPECT_TRUE(twice.isnan().all().item<bool>());
  on_cpu.fill_(10);
  on_gpu.fill_(100);
  replay();
  EXPECT_EQ(twice[0].item<float>(), 2 * (1 + 1 + 100));
}

TEST(SimulatedGpu, RefusesToWaitForTheHostInAGraph) {
  const at::Tensor x = ones_on(kFirstGpu);
  for (const auto& wait : std::vector<std::function<void()>>{
           [&] { x.sum().item(); },
           [&] { x.cpu(); },
           [&] { x.copy_(ones_on(at::kCPU)); },
           [&] { x.nonzero(); },
           [&] { x.index({x > 0}); },
           [] { torch::cuda::synchronize(); },
       }) {
    EXPECT_SAYS(refusal_of([&] { captured(wait); }), "not permitted when stream is capturing");
  }
}

}  // namespace
}  // namespace lockstep
