#pragma once

#include <string>

#include "harness/torch/cli/command.hpp"

namespace lockstep {

/// Without control characters. Names come from users' files, and must not steer a terminal.
std::string inert(std::string text);

/// Where a command's output goes.
class Console {
 public:
  /// Throws UsageError if a file that the command names cannot be written, before any work is lost on it.
  explicit Console(const Command& command);
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

  /// One line on standard error that the next replaces; nothing unless that is a terminal.
  void progress(const std::string& doing) const;
  /// To standard output, unless that is kept for JSON.
  void print(const std::string& text) const;
  /// Writes a file that the command named; "-" is standard output, and an empty name is none.
  void write(const std::string& file, const std::string& text) const;

 private:
  bool quiet_ = false;
  bool terminal_;
};

}  // namespace lockstep
