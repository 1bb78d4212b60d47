#pragma once

#include <optional>
#include <string>

namespace lockstep {

/// A process's place in a job, as torchrun, Slurm or a leader puts it in the environment.
struct World {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  std::string address;
  int port = 0;

  /// Nothing outside a job. Throws std::runtime_error if the variables are incomplete or contradict each other.
  static std::optional<World> from_environment();
  /// From now on, neither this process nor its children are in a job.
  static void leave();
};

// A leader hands these descriptors to rank 0.
inline constexpr const char* kChannelVariable = "LOCKSTEP_RANK_CHANNEL";
inline constexpr const char* kListenerVariable = "LOCKSTEP_RANK_LISTENER";

/// A whole number from the environment. Throws std::runtime_error if it is set to anything else.
std::optional<int> number_from(const char* variable);

}  // namespace lockstep
