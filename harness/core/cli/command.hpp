#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/core/engine/options.hpp"

namespace lockstep {

/// A command line, read.
struct Command {
  std::string verb;
  std::vector<std::string> patterns;  ///< or whatever else follows the verb
  Options options;
  std::string json;  ///< a file, or "-" for standard output
  std::string junit;
  std::string html;
  std::string markdown;
  std::string exported;
  std::string out;
  bool overwrite = false;
  bool all_runs = false;
  Run run;  ///< the one that `record` writes
  bool time_in_turns = false;
  std::string from;
  std::string to;
  std::string script;
  std::vector<std::string> required;  ///< globs of the cases that must not be skipped
  Scaling scaling;
  std::string history;
  bool no_history = false;
  std::string commit;
  std::string machine;
  std::optional<Waiver> accept;
  std::string name;  ///< of the one case of `diff`
  std::optional<std::int64_t> seed;
  bool no_speed = false;
  bool no_logic = false;
  bool steps_given = false;
  std::optional<std::int64_t> until;
  std::optional<std::int64_t> timeout;  ///< of a user's training, which has none by default
  std::string good;
  std::string bad = "HEAD";
  std::string build;
  bool speed = false;                  ///< `bisect` looks for a slowdown
  int channel = -1;                    ///< a socket to the Python that called `diff`
  std::string calls;                   ///< the folder of its tensors, if it has called `diff_call`
  std::vector<std::string> functions;  ///< the sides that it runs itself

  /// Whether its speeds go into a history.
  [[nodiscard]] bool logs_speeds() const { return (verb == "bench" || verb == "diff") && !history.empty(); }
  /// Whether it reruns trainings of the user's own.
  [[nodiscard]] bool reruns() const { return verb == "diff" || verb == "bisect" || !script.empty(); }
  /// The steps to which both sides of a diff go on.
  [[nodiscard]] std::int64_t last_step() const { return until.value_or(steps_given ? 0 : kDefaultUntil); }
  /// Whether it needs the scenarios, and so LibTorch.
  [[nodiscard]] bool needs_libtorch() const {
    return verb != "history" && verb != "report" && verb != "compare" && !reruns();
  }
};

enum class Verbs : std::uint8_t { Core, All };

/// Nothing, if it has printed the help that was asked for. Throws UsageError.
std::optional<Command> parse_command(std::vector<std::string> arguments, Verbs offered);

}  // namespace lockstep
