#include "harness/torch/run/peak_memory.hpp"

#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/ranks.hpp"
#include "harness/torch/train/memory_meter.hpp"

namespace lockstep {

Memory memory_of(const Case& chosen, const TrainingConfig& timed) {
  if (timed.distributed && timed.group == nullptr) return Ranks::memory(chosen, timed);
  // cuDNN tunes itself once for each thread, by trying algorithms with large workspaces. So the metered trainer, whose
  // threads may be new, must not tune. But a thread keeps its first choice, so the threads that last have to tune
  // first.
  if (timed.device.is_cuda()) chosen.candidate(timed)->train(1);
  const Untuned untuned;
  const MemoryMeter meter(timed.devices());
  std::unique_ptr<Training> training = chosen.candidate(timed);
  training->train(DataLoader::kStepsPerEpoch);
  const std::int64_t with_it = meter.bytes();
  training.reset();
  return {.peak = meter.peak_bytes(), .held = with_it - meter.bytes()};
}

}  // namespace lockstep
