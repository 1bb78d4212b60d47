#pragma once

#include <chrono>

#include "harness/torch/distributed/world.hpp"

namespace lockstep {

/// Joins the job, and does what the leader asks until it is told to quit. It never returns, since the destructors of
/// a process group may wait for ranks that are gone. `logged` says that a leader keeps its output.
[[noreturn]] void serve_as_rank(const World& world, std::chrono::seconds timeout, bool logged);

}  // namespace lockstep
