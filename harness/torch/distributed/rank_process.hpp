#pragma once

#include <sys/types.h>

#include <lockstep/named.hpp>
#include <optional>
#include <string>
#include <vector>

#include "harness/torch/distributed/channel.hpp"

namespace lockstep {

/// Set in a process that a leader started as a rank. It is no argument, since the program may have a main of its own.
inline constexpr const char* kRankVariable = "LOCKSTEP_AS_RANK";

/// This program, started again as a rank. It is killed with this object, or by the kernel when the leader dies, and
/// what it prints is kept in memory, so it leaves nothing behind.
class RankProcess {
 public:
  RankProcess(int rank, const Named<std::string>& variables, const std::vector<int>& inherited);
  RankProcess(const RankProcess&) = delete;
  RankProcess& operator=(const RankProcess&) = delete;
  ~RankProcess();

  /// Looks whether it has ended, or been stopped or continued.
  void refresh();
  [[nodiscard]] bool ended() const { return status_.has_value(); }
  [[nodiscard]] bool killed() const;
  [[nodiscard]] bool stopped() const { return stopped_; }

  /// As in "was killed by signal 9 (Killed)".
  [[nodiscard]] std::string fate() const;
  [[nodiscard]] std::string last_words(int lines) const;

 private:
  Descriptor log_;
  pid_t pid_;
  std::optional<int> status_;
  bool stopped_ = false;
};

}  // namespace lockstep
