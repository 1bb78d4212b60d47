#pragma once

#include <string>

#include "harness/core/cli/command.hpp"

namespace lockstep {

/// Without control characters. Names come from users' files, and must not steer a terminal.
std::string inert(std::string text);

/// Where a command's output goes.
class Console {
 public:
  /// Claims the files that the command names.
  explicit Console(const Command& command);
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

  /// One line on standard error that the next replaces; nothing unless that is a terminal.
  void progress(const std::string& doing) const;
  /// The same, but where no line can be replaced it gets one of its own.
  void announce(const std::string& doing) const;
  /// To standard output, unless that is kept for JSON. If nobody reads it, the work goes on for the sake of the files.
  void print(const std::string& text);
  /// Writes a file that the command named; "-" is standard output, and an empty name is none.
  void write(const std::string& file, const std::string& text);
  /// Throws UsageError if standard output could not be written.
  void finish() const;

 private:
  bool quiet_ = false;
  bool has_files_ = false;
  bool terminal_;
  int lost_output_ = 0;  ///< the errno
};

}  // namespace lockstep
