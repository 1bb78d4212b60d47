#pragma once

#include <chrono>
#include <filesystem>
#include <fstream>

#include "harness/core/engine/source.hpp"

namespace lockstep {

/// Keeps an eye on one run from outside: it tells how far a long one has come, and notices one that stalls.
class Vigil {
 public:
  struct Options {
    std::string run;  ///< what to call it
    Progress progress;
    Progress announce;             ///< hears less often, for a log
    std::filesystem::path pulses;  ///< the file that gets a line a step
    std::int64_t until = 0;        ///< zero unless it is a long run
    std::filesystem::path beat;    ///< the file that grows with each update
    std::optional<std::int64_t> timeout;
  };

  explicit Vigil(Options options) : options_(std::move(options)) {}

  /// To be called often. Returns `has_stalled`.
  bool look();
  /// The time for which it waited for its turn is no stall.
  void resume() { beaten_ = Clock::now(); }
  [[nodiscard]] bool has_stalled() const { return stalled_; }

 private:
  using Clock = std::chrono::steady_clock;

  void tell_progress(Clock::time_point now);

  Options options_;
  Clock::time_point looked_ = Clock::now();
  Clock::time_point announced_ = looked_;
  Clock::time_point beaten_ = looked_;
  std::uintmax_t beats_ = 0;
  std::streamoff read_ = 0;
  std::int64_t steps_ = 0;
  std::optional<std::pair<Clock::time_point, std::int64_t>> first_seen_;  ///< which leaves the start-up out
  bool stalled_ = false;
};

}  // namespace lockstep
