#pragma once

#include <functional>
#include <string_view>

#include "tests/simulated_gpu/launch.hpp"

namespace lockstep::simulated {

/// Records the kernels that `work` launches, from any thread, and returns what replays them. As on CUDA, recording
/// changes no memory, and a replay has the numbers and the addresses of the recording.
std::function<void()> capture_graph(const std::function<void()>& work);

/// Throws if a graph is being recorded.
void refuse_while_capturing(std::string_view what);

/// Runs a kernel, and adds it to the graph that is being recorded, if one is.
torch::jit::Stack submit(const Launch& launch);

}  // namespace lockstep::simulated
