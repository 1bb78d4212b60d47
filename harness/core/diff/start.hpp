#pragma once

#include "harness/core/diff/side.hpp"
#include "harness/core/diff/vigil.hpp"
#include "harness/core/guard/file_guard.hpp"

namespace lockstep {

/// How far a run that stays alive may go, as the training counts its steps. python/lockstep/_link/turns.py is the other
/// end.
struct Turn {
  static constexpr std::int64_t kEnd = std::int64_t{1} << 40;

  std::int64_t judged = kEnd;  ///< the step being judged: nothing before its state is needed
  std::int64_t until = kEnd;   ///< the run waits once it has recorded this step
  std::int64_t led = kEnd;     ///< the last step that its leader has recorded
};

/// One start of a training. Whatever it does to the user's files is undone when it ends, or is destroyed.
class Start {
 public:
  struct Options {
    const Side* side;
    std::string who;  ///< for a message
    Job job;
    std::filesystem::path begun;  ///< exists once training has begun
    std::filesystem::path room;   ///< an empty folder
    Vigil::Options vigil;
  };

  Start(FileGuard& guard, Options options, Turn first);

  /// Tells a waiting run what it need not hold any more.
  void tell(Turn turn);
  /// Lets it run until it waits or has ended, and calls `meanwhile` often. Returns the step for which it waits, if that
  /// is one of its leader's.
  std::optional<std::int64_t> go(Turn turn, const std::function<void()>& meanwhile = [] {});

  [[nodiscard]] Turn turn() const { return turn_; }
  /// The last step after which it has waited.
  [[nodiscard]] std::int64_t reached() const;
  [[nodiscard]] bool has_begun() const { return std::filesystem::exists(options_.begun); }
  [[nodiscard]] bool has_ended() const { return run_.has_ended(); }

  /// Of one that has ended.
  const Finished& finished();
  /// Throws std::runtime_error, with the cause, unless it has ended well.
  void require_success();

 private:
  [[nodiscard]] std::int64_t said(const char* name) const;

  Options options_;
  Turn turn_;
  Vigil vigil_;
  FileGuard::Run run_;
  std::optional<Finished> finished_;
};

}  // namespace lockstep
