#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// The `cuda-graph` mode: the forward and backward passes are recorded once for each batch size, and replayed. The
/// update stays outside the graph, so the rate and the step count are never frozen in it.
struct CudaGraph {
  using Work = std::function<void()>;

  /// A graph reads and writes the same memory at every replay.
  struct Recording {
    MicroBatch micro_batch;
    Pass pass;
    Tensors gradients;
    Work replay;
  };

  std::map<std::pair<std::int64_t, std::size_t>, Recording> recordings;  ///< by batch size and turn
  /// As gpu::Runtime::capture.
  Stage<Work(const Work& warm_up, const Work& work)> capture;
};

}  // namespace lockstep
