#include "harness/torch/run/peak_memory.hpp"

#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/ranks.hpp"
#include "harness/torch/train/memory_meter.hpp"

namespace lockstep {

std::int64_t peak_bytes_of(const Case& chosen, const TrainingConfig& timed) {
  if (timed.distributed && timed.group == nullptr) return Ranks::peak_bytes(chosen, timed);
  // cuDNN tunes itself once for each thread, by trying algorithms with large workspaces. So the metered trainer, whose
  // threads may be new, must not tune. But a thread keeps its first choice, so the threads that last have to tune
  // first.
  if (timed.device.is_cuda()) chosen.candidate(timed)->train(1);
  const Untuned untuned;
  const MemoryMeter meter(timed.devices());
  chosen.candidate(timed)->train(DataLoader::kStepsPerEpoch);
  return meter.peak_bytes();
}

}  // namespace lockstep
