// Which runs of a user's training there can be, and which run each of them follows.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "harness/core/sources/stored.hpp"

namespace lockstep {

/// The folders of both sides' default runs, within which their other runs lie.
struct Homes {
  std::filesystem::path leader;
  std::filesystem::path follower;
};

/// All of a producer but its `write`. With a leader, each run follows the leader's own. `wanted` may withhold runs that
/// the training could give.
Producer reruns_of(StoredSource* leader, std::function<bool(const Run&)> wanted);

/// Whether a run follows one of the candidate's.
inline bool follows_another(const Run& run, bool leads) { return !leads || run.variation.rounded; }

/// The folders that a run writes and reads, as fields of its request. `followed` is the run that it follows, if any.
nlohmann::json places_of(const Run& run, const Run& followed, bool leads, const Homes& homes);

/// Reads on from the name of a side.
std::string purpose_of(const Run& run);

}  // namespace lockstep
