// What `--device cuda` puts where, and what it says of it.

#include <torch/library.h>

#include "bench/bench.hpp"
#include "bench/throughput.hpp"
#include "harness/torch/gpu/gpu.hpp"
#include "harness/torch/run/environment.hpp"
#include "harness/torch/run/live_source.hpp"
#include "harness/torch/run/peak_memory.hpp"
#include "harness/torch/run/ranks.hpp"
#include "harness/torch/train/operator_watch.hpp"
#include "tests/simulated/checks.hpp"
#include "tests/simulated_gpu/devices.hpp"

namespace lockstep {
namespace {

void no_progress(const std::string& /*doing*/) {}

TEST(OnGpus, AConstantLeftOnTheCpuIsAnError) {
  const TrainingConfig config =
      small_config_on_gpu("accumulate", [](const at::Tensor& y) { return y * at::ones({8}, y.scalar_type()); });
  EXPECT_SAYS(outcome_of(check_config(config)), "Expected all tensors to be on the same device");
}

TEST(OnGpus, TheRecordOfAStepCostsAFewWaits) {
  const auto candidate = [](const TrainingConfig& variant) { return Case().candidate(variant); };
  LiveSource source(config_on_gpu("transformer/accumulate"), candidate, no_progress);
  const std::unique_ptr<Trainer> leader = source.lead({.cuts = true});
  const std::unique_ptr<Follower> follower = source.follow({.cuts = true});
  follower->load(leader->enter(), 0, {});
  const std::int64_t before = simulated::waits();
  const Record led = leader->step();
  const Record followed = follower->follow(led);
  EXPECT_LT(simulated::waits() - before, std::ssize(led) / 4);
}

TEST(OnGpus, AShardLeftOnTheFirstDeviceIsAnError) {
  const auto leave_it = [](Loop& loop) {
    loop.forward.wrap([](const auto& forward, MicroBatch micro_batch) {
      micro_batch.batch = micro_batch.batch.map([](const at::Tensor& tensor) { return tensor.to(kFirstGpu); });
      return forward(micro_batch);
    });
  };
  const TrainingConfig config = small_config_on_gpu("data-parallel");
  EXPECT_EQ(outcome_of(check_config(config)), "pass");
  EXPECT_SAYS(outcome_of(check_changed(config, leave_it)), "got cuda:1 and cuda:0");
}

/// Records SGD's update in a graph of its own, with the rate as a number or as a tensor on the device.
CaseResult check_captured_update(bool rate_on_device) {
  TrainingConfig config = small_config_on_gpu("cuda-graph");
  config.scenario.recipe = {.optimizer = Sgd{.lr = 0.1}, .schedule = [](std::int64_t step) { return step + 1; }};
  const auto capture_update = [=](Loop& loop) {
    loop.update = [=, &loop,
                   rate = at::zeros({}, at::TensorOptions(rate_on_device ? kFirstGpu : at::kCPU).dtype(at::kDouble)),
                   replay = std::function<void()>()]() mutable {
      rate.fill_(loop.optimizer->rate());
      const auto update = [&] {
        for (const at::Tensor& parameter : loop.parameters.values()) parameter.sub_(parameter.grad() * rate);
      };
      if (!replay) replay = gpu::runtime().capture(kFirstGpu, [] {}, [&] { OperatorWatch::unseen(update); });
      replay();
    };
  };
  return check_changed(config, capture_update, 2);
}

TEST(OnGpus, ALearningRateFrozenIntoAGraphDiverges) {
  EXPECT_EQ(outcome_of(check_captured_update(/*rate_on_device=*/true)), "pass");
  const CaseResult frozen = check_captured_update(/*rate_on_device=*/false);
  EXPECT_SAYS(outcome_of(frozen), "update-scale at step 1");
  EXPECT_NEAR(frozen.finding.value().factor.value(), 0.5, 1e-6);
}

TEST(OnGpus, AGraphGetsItsLayersThroughATwin) {
  Case chosen = Case::make("vgg16/cuda-graph+amp-bf16", {.steps = 2, .device = "cuda"});
  const CaseResult correct = check_case(chosen, no_progress);
  EXPECT_EQ(outcome_of(correct), "pass");
  EXPECT_LT(correct.working.value().error, 0.03);

  const auto spoil_the_graph_alone = [](Loop& loop) {
    loop.differentiate.wrap([&loop](const auto& differentiate, const MicroBatch& micro_batch) {
      Pass pass = differentiate(micro_batch);
      if (!loop.config.cuts) loop.parameters.begin()->second.mutable_grad().mul_(1.05);
      return pass;
    });
  };
  const Fault fault{.inject = spoil_the_graph_alone};
  chosen.fault = &fault;
  EXPECT_EQ(check_case(chosen, no_progress).checks.back().verdict, Verdict::Diverged);
}

TEST(OnGpus, AGraphIsSkippedOnlyIfAShapeDependsOnTheData) {
  const auto through = [](const auto& last) { return check_config(small_config_on_gpu("cuda-graph", last)); };
  const CaseResult routed = check_config(config_on_gpu("moe/cuda-graph"));
  EXPECT_EQ(routed.verdict, Verdict::Skipped);
  EXPECT_SAYS(routed.reason, "aten::nonzero gives a shape");
  EXPECT_SAYS(through([](const at::Tensor& y) { return y + y.index({y > 0}).sum(); }).reason, "aten::index gives");
  const auto reversed = [](const at::Tensor& y) { return y.index({"...", at::arange(7, -1, -1, y.device())}); };
  EXPECT_EQ(outcome_of(through(reversed)), "pass");
}

TEST(OnGpus, AScenarioMayCallAnOperatorThatOnlyCudaHas) {
  const auto through_cuda = [](const at::Tensor& y) {
    static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("lockstep_tests::only_on_cuda", "");
    return y + op.typed<at::Tensor(const at::Tensor&)>().call(y.detach());
  };
  EXPECT_EQ(outcome_of(check_config(small_config_on_gpu("data-parallel", through_cuda))), "pass");
}

TEST(OnGpus, ADrawFromTheGpusGeneratorIsNamed) {
  const auto noisy = [](const at::Tensor& y) { return std::get<0>(at::native_dropout(y, 0.5, true)); };
  EXPECT_SAYS(outcome_of(check_config(small_config_on_gpu("accumulate", noisy))),
              "global generator through aten::native_dropout");
}

TEST(OnGpus, AModelThatIsBuiltOnTheGpuIsSeeded) {
  TrainingConfig config = small_config_on_gpu("accumulate");
  config.scenario.model = [make = config.scenario.model] {
    auto model = make();
    for (const at::Tensor& parameter : model->parameters()) parameter.set_data(at::randn(parameter.sizes(), kFirstGpu));
    return model;
  };
  EXPECT_EQ(outcome_of(check_config(config)), "pass");
}

std::int64_t peak_on_gpu(const std::string& name) {
  const Options options{{.device = "cuda"}};
  const Ranks ranks(options);
  const Production production;
  Case chosen = Case::make(name, options);
  chosen.config.timed = true;
  return memory_of(chosen, chosen.config).peak;
}

// The simulated cuBLAS keeps 32 MB for each thread and stream, and cuDNN tunes in 256 MB.
TEST(OnGpus, PeakMemoryLeavesOutTheLibrariesWorkspaces) {
  const std::int64_t plain = peak_on_gpu("vgg16/reference");
  EXPECT_GT(plain, 1 << 20);
  EXPECT_LT(plain, 16 << 20);
  for (const char* name : {"vgg16/data-parallel", "vgg16/cuda-graph", "vgg16/ddp"}) {
    const std::int64_t peak = peak_on_gpu(name);
    EXPECT_GT(peak, plain / 2) << name;
    EXPECT_LT(peak, plain * 2) << name;
  }
}

TEST(OnGpus, TheTimingCodeRuns) {
  const Options options{{.device = "cuda"}};
  const Case chosen = Case::make("ensemble/data-parallel", options);
  const Speed speed = measure_throughput({&chosen}, no_progress).at(0);
  EXPECT_GT(speed.samples_per_second.low, 0);
  EXPECT_TRUE(std::isfinite(speed.speedup.high));
  EXPECT_EQ(speed.series, "ensemble/data-parallel --device cuda");
}

TEST(SimulatedGpu, IsNeverBenchmarked) {
  const Case chosen = Case::make("ensemble/vmap", {.device = "cuda"});
  EXPECT_SAYS(refusal_of([&] { bench_cases({chosen}, {}, no_progress, [](const CaseResult&) {}); }), "never timed");
  EXPECT_SAYS(refusal_of([&] { time_alone(chosen, [](const Repetition&) {}); }), "never timed");
}

TEST(SimulatedGpu, IsNeverReportedAsAGpu) {
  EXPECT_EQ(describe_environment().find("gpu"), nullptr);
  EXPECT_EQ(describe_environment()["simulated_gpus"], "2");
  EXPECT_EQ(Case::make("ensemble/vmap", {.device = "cuda"}).settings().device, "simulated");
  const Outcome outcome = check("ensemble/ddp", {"--device", "cuda", "--steps", "1"});
  EXPECT_THAT(outcome, Passes());
  EXPECT_SAYS(outcome.message, "2 processes over simulated NCCL");
  EXPECT_SAYS(outcome.message, "This ran on a simulated GPU");
}

TEST(SimulatedGpu, SkipsACudaKernelByName) {
  const Outcome outcome = check("ensemble/kernel", {"--device", "cuda"});
  EXPECT_EQ(outcome.verdict, "skipped");
  EXPECT_SAYS(outcome.message, "needs a real GPU");
}

}  // namespace

TORCH_LIBRARY(lockstep_tests, library) {  // NOLINT: the macro's own code
  library.def("only_on_cuda(Tensor x) -> Tensor");
  library.impl("only_on_cuda", c10::DispatchKey::CUDA, [](const at::Tensor& x) { return x.sin(); });
}

}  // namespace lockstep
