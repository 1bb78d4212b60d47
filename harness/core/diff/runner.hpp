#pragma once

#include <nlohmann/json_fwd.hpp>

#include "harness/core/diff/company.hpp"
#include "harness/core/diff/reruns.hpp"
#include "harness/core/diff/side.hpp"
#include "harness/core/sources/stored.hpp"
#include "harness/core/system/files.hpp"

namespace lockstep {

/// With more than this in a step, a model counts as large.
inline constexpr std::int64_t kLargeStepBytes = 256'000'000;

/// What holds for every run of a diff.
struct RunnerOptions {
  std::optional<std::int64_t> steps;  ///< without it, a script that enters lockstep.record chooses, and runs to its end
  std::optional<std::int64_t> seed;
  bool strict = false;
  bool adopts_inputs = false;
  bool adopts_state = false;
  bool looks_ahead = false;  ///< a leader's first run goes on for a moment, to see whether another training follows
  std::optional<std::int64_t> timeout;  ///< the seconds that a run may go without a step
  bool takes_turns = false;  ///< large runs stay alive and hold their tensors, in place of writing them to disk
  Progress starting;
  Progress progress = [](const std::string&) {};
};

/// Reruns trainings. The recorder learns from the environment where the trace goes, whom it follows, and how the run
/// departs from the script; python/lockstep/_link/request.py is the other end.
class Runner {
 public:
  explicit Runner(RunnerOptions options);

  /// Folders that no run has used.
  [[nodiscard]] Homes new_homes();
  /// The first steps of a training, as `reruns_of` says.
  [[nodiscard]] StoredSource source(const Side& training, const Homes& homes, StoredSource* leader,
                                    std::function<bool(const Run&)> wanted);

  /// From now on, the runs of `source` that are for the logic check take no more steps than this.
  void shorten_logic(std::int64_t steps) { logic_steps_ = steps; }

  /// Makes a long run of a training that `source` has run before. With `part`, it may take turns.
  void run_long(const Side& training, nlohmann::json request, const std::string& purpose, std::optional<Part> part);

  Company& company() { return company_; }

  /// Runs it unwatched for so many steps, and returns the timing that the recorder wrote. The weights are sampled after
  /// `judged` updates.
  nlohmann::json time(const Side& training, std::int64_t steps, std::int64_t judged,
                      const std::string& purpose = kForSpeed);
  /// The same as one of the company, whose name this returns. If it takes turns, it then waits to go further.
  std::filesystem::path join_timed(const Side& training, std::int64_t steps, std::int64_t judged,
                                   const std::optional<std::filesystem::path>& after);
  [[nodiscard]] nlohmann::json timing_of(const Side& training, const std::filesystem::path& name) const;

  /// The output of a leader that failed after its judged steps, if one did.
  [[nodiscard]] const std::optional<std::string>& failure_ahead() const { return failure_ahead_; }

 private:
  static constexpr const char* kForSpeed = ", for its speed";

  void record(const Side& training, nlohmann::json request, const std::string& purpose, const Part& part);
  /// Returns when it waits for its next turn, or has ended. Training has begun once the path `begun` exists.
  void launch(const Side& training, const nlohmann::json& request, const std::string& purpose,
              const std::filesystem::path& begun, std::optional<Part> part);
  std::unique_ptr<Start> start(const Side& training, nlohmann::json request, const std::string& purpose,
                               const std::filesystem::path& begun, std::optional<Turn> first);
  [[nodiscard]] std::runtime_error never_trained(const Side& training) const;

  HeldSignals signals_;
  RunnerOptions options_;
  TemporaryFolder scratch_;
  FileGuard guard_{scratch_ / ""};
  /// Whether the recorder looks for the model itself. That is corrected if it was the wrong guess.
  std::map<const Side*, bool> discovers_;
  std::optional<std::string> failure_ahead_;
  std::optional<std::int64_t> logic_steps_;
  int homes_ = 0;
  int runs_ = 0;
  std::string output_;  ///< of the last run that has ended
  Company company_{options_.takes_turns};
};

}  // namespace lockstep
