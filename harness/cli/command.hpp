#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/run/options.hpp"

namespace lockstep {

/// A command line, read.
struct Command {
  std::string verb;
  std::vector<std::string> patterns;  ///< or whatever else follows the verb
  Options options;
  std::string json;  ///< a file, or "-" for standard output
  std::string junit;
  std::string out;
  bool overwrite = false;
  bool time = false;
  std::string from;
  std::string to;
  std::string script;
  std::vector<std::string> required;  ///< globs of the cases that must not be skipped
};

/// Nothing, if it has printed the help that was asked for. Throws UsageError.
std::optional<Command> parse_command(int argc, char** argv);

}  // namespace lockstep
