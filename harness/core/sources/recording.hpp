// Turns a run of any source into a trace. The caller fills in the header, and closes it.
#pragma once

#include "harness/core/engine/source.hpp"
#include "harness/core/trace/writer.hpp"

namespace lockstep {

struct Recording {
  Run run;
  std::int64_t steps = 0;
  const Trace* leader = nullptr;
  Progress progress = [](const std::string&) {};
};

/// For a trainer that needs no telling: one that runs free, or that follows the leader by itself.
void record_run(Trainer& trainer, const Recording& recording, TraceWriter& trace);

/// Gives the follower the leader's state and gradients at each step, as the driver would.
void record_following(Follower& follower, const Recording& recording, TraceWriter& trace);

}  // namespace lockstep
