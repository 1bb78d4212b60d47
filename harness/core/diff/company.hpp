#pragma once

#include <list>
#include <map>
#include <set>

#include "harness/core/diff/start.hpp"

namespace lockstep {

/// A run as one of a company.
struct Part {
  std::filesystem::path name;
  std::optional<std::filesystem::path> leader;  ///< the name of the run that it follows
  std::vector<std::filesystem::path> traces;    ///< the folders that it writes
  std::int64_t first = 0;                       ///< the step that is wanted of it
  bool is_default = false;                      ///< a default run, of which most checks have need
  bool finishes = false;                        ///< it goes on to its end when it is released
  bool is_guest = false;                        ///< it gives way to the next to join, and can catch up again
  std::function<void(Start&)> conclude;         ///< throws if it has ended badly
};

/// The runs that are alive: one leader that holds its tensors, and those that follow it. They take turns, a step at a
/// time. A leader that has little to hold runs to its end at once, and so do its followers. Whatever shows that the
/// runs cannot live side by side throws Crowded.
class Company {
 public:
  /// Gets the first turn, and whether the run is to take turns at all.
  using Starter = std::function<std::unique_ptr<Start>(Turn first, bool takes_turns)>;

  explicit Company(bool allowed) : allowed_(allowed) {}

  /// Starts it, unless it is alive, and returns once it has recorded its first step or has ended.
  void join(Part part, const Starter& start);
  /// The same for a later step, after which the earlier ones are gone. It does nothing for a run that is not alive.
  void reach(const std::filesystem::path& name, std::int64_t step);
  /// Unless this leader and its followers still hold that step, or never held any, their traces are withdrawn.
  void rewind(const std::filesystem::path& leader, std::int64_t step);
  /// Ends all runs, after those that finish have done so.
  void release();
  void disband() { members_.clear(); }

  [[nodiscard]] bool is_alive(const std::filesystem::path& name) const;
  [[nodiscard]] bool is_allowed() const { return allowed_; }
  [[nodiscard]] bool is_empty() const { return members_.empty(); }

 private:
  struct Member {
    Part part;
    std::unique_ptr<Start> start;
  };

  void advance(Member& member, std::int64_t until);
  void conclude(Member& member);
  void watch(const Member& running);
  void withdraw(const std::filesystem::path& leader);
  [[noreturn]] void give_up();

  bool allowed_;
  std::list<Member> members_;  ///< the leader first
  std::int64_t judged_ = 0;
  std::chrono::steady_clock::time_point watched_;
  std::chrono::steady_clock::time_point joined_;
  std::chrono::steady_clock::duration leader_took_{};                      ///< until its first step
  std::map<std::filesystem::path, std::set<std::filesystem::path>> held_;  ///< the traces of each company so far
  std::set<std::filesystem::path> crowded_;                                ///< leaders that must use the store
};

}  // namespace lockstep
