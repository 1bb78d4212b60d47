#pragma once

#include "harness/core/diff/runner.hpp"
#include "harness/core/diff/schedule.hpp"
#include "harness/core/sources/compare.hpp"

namespace lockstep {

/// Which runs a window gets, each with those before it.
enum class Depth : std::uint8_t { Traces, Layers, Logic };

/// Two trainings, and how their traces are compared.
struct TrainingPair {
  Runner* runner;
  const Side* reference;
  const Side* candidate;
  CompareOptions compare;
  Depth deepest = Depth::Logic;
  bool takes_turns = false;   ///< the runs are large, and hold their tensors
  std::int64_t unfolded = 1;  ///< as in Trace::unfold
};

/// Long runs of both sides that record the same windows. Between those, each side trains by itself.
/// Large ones first go through all the steps without a window, and then again in turns, as the windows are judged.
/// python/lockstep/_roles/course.py is the other end.
class Round {
 public:
  /// Runs the candidate. With `cuts_in_default`, the default runs have cuts, which saves two runs where every window
  /// will need its layers.
  Round(const TrainingPair& pair, std::vector<Window> windows, std::int64_t until, bool cuts_in_default);
  Round(const Round&) = delete;
  Round& operator=(const Round&) = delete;
  ~Round();

  [[nodiscard]] const Pulses& led() const { return led_; }
  [[nodiscard]] const std::vector<Window>& windows() const { return windows_; }
  /// Runs the reference.
  Pulses follow(std::int64_t until);
  /// Drops the windows that begin there or later.
  void end_at(std::int64_t step);
  /// Whether it can judge these, which then are its only windows.
  bool take(const std::vector<Window>& wanted);

  /// The windows must be judged in their order. A run is made when it is first needed, for all that are left.
  CaseResult judge(const Window& window, Depth depth);

  // Each runs the reference again, with its weights pushed off their course between the windows.
  /// Its pulses, as far as it gets.
  Pulses wander(std::int64_t until);
  /// Whether it then takes the window's first step in another way, though from the same state.
  bool carries_more(const Window& window);

 private:
  /// Whose run it is. A wanderer is the reference, with its weights pushed off their course.
  enum class Who : std::uint8_t { Candidate, Reference, Wanderer };

  [[nodiscard]] Run as_stored(const Run& run) const;
  [[nodiscard]] Homes homes_at(const Window& window, Who who = Who::Reference) const;
  [[nodiscard]] std::filesystem::path pulses_of(const Run& run, Who who) const;
  /// Of the run that records the windows.
  [[nodiscard]] std::filesystem::path name_of(const Run& run, Who who) const;
  /// It records the windows that begin at `from` or later, and before `until`.
  void launch(const Run& run, Who who, std::int64_t from, std::int64_t until);
  /// The default run, from the first step on.
  void survey(Who who, std::int64_t until) { launch({}, who, pair_->takes_turns ? until : 0, until); }
  StoredSource source(const Window& window, StoredSource* leader, Depth depth);

  const TrainingPair* pair_;
  std::vector<Window> windows_;
  bool cuts_in_default_;
  Homes homes_;
  Pulses led_;
  std::map<std::filesystem::path, std::exception_ptr> failures_;  ///< so that no run fails once for each window
};

}  // namespace lockstep
