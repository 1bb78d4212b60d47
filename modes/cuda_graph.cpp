#include "modes/cuda_graph.hpp"

#include "harness/torch/gpu/gpu.hpp"
#include "harness/torch/train/operator_watch.hpp"
#include "harness/torch/train/registry.hpp"

namespace lockstep {
namespace {

/// The first passes pick kernels and allocate workspaces, which a recording must not do.
constexpr int kWarmUpPasses = 3;

void record(Loop& loop, CudaGraph::Recording& recording, const MicroBatch& first,
            const std::function<Pass(const MicroBatch&)>& differentiate) {
  recording.micro_batch = first;
  recording.micro_batch.batch = copy_of(first.batch);
  // The key of the noise changes at every step, so the graph must read it from the device.
  recording.micro_batch.options.stream = first.options.stream.to(loop.config.device).clone();

  const auto work = [&loop, &recording, differentiate] {
    loop.zero_gradients();
    // Nothing may keep the autograd graph: its nodes would tie the next pass to this stream.
    const Pass pass = differentiate(recording.micro_batch);
    recording.pass = {.loss = pass.loss.detach(), .rows = pass.rows};
    recording.gradients = gradients_of(loop.parameters);
  };
  const auto warm_up = [&] {
    const Tensors buffers = copy_of(loop.model.buffers);
    for (int pass = 0; pass < kWarmUpPasses; ++pass) work();
    assign(loop.model.buffers, buffers);
  };
  // A watch may read values back, which a recording forbids. It has seen the same kernels in the warm-up.
  recording.replay = loop.part<CudaGraph>().capture(warm_up, [work] { OperatorWatch::unseen(work); });
}

void install_cuda_graph(Loop& loop) {
  CudaGraph& mode = loop.part<CudaGraph>();
  mode.capture = [&loop](const auto& warm_up, const auto& work) {
    return gpu::runtime().capture(loop.config.device, warm_up, work);
  };
  if (loop.config.cuts) return;  // a replay calls no operator, so this is the twin that shows the cuts
  loop.differentiate.wrap([&](const auto& differentiate, const MicroBatch& micro_batch) {
    CudaGraph::Recording& recording = mode.recordings[{rows_of(micro_batch.batch), micro_batch.options.turn}];
    if (!recording.replay) record(loop, recording, micro_batch, differentiate);
    assign(recording.micro_batch.batch, micro_batch.batch);
    recording.micro_batch.options.stream.fill_(micro_batch.options.stream.item());
    recording.replay();
    for (const auto& [name, gradient] : recording.gradients) loop.parameters[name].mutable_grad() = gradient;
    return recording.pass;
  });
}

SkipReason needs_of_cuda_graph(const TrainingConfig& config) {
  if (config.scenario.has.inner_backward) return "its forward pass calls autograd a varying number of times";
  if (config.scenario.weight) return "the weight of its loss changes with each batch, and a graph would freeze it";
  if (config.has(Feature::RecomputesRegions)) return "a recomputation cannot be recorded from inside the backward pass";
  return std::nullopt;
}

const bool kHasCudaGraph = add_mode({.name = "cuda-graph",
                                     .reach = Reach::Step,
                                     .features = {Feature::CapturesGraph},
                                     .needs = needs_of_cuda_graph,
                                     .needs_gpu = true,
                                     .install = install_cuda_graph});

}  // namespace
}  // namespace lockstep
