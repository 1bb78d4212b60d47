#include "harness/core/cli/console.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <iostream>

#include "harness/core/cli/outputs.hpp"

namespace lockstep {

std::string inert(std::string text) {
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if ((byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7f) text[i] = '?';
    // The second block of control characters, in UTF-8.
    if (byte == 0xc2 && i + 1 < text.size() && (static_cast<unsigned char>(text[i + 1]) & 0xe0) == 0x80)
      text.replace(i, 2, "?");
  }
  return text;
}

Console::Console(const Command& command) : terminal_(isatty(STDERR_FILENO) != 0) {
  claim_outputs(command);
  for (const std::string& file : {command.json, command.junit, command.html, command.markdown, command.exported}) {
    quiet_ = quiet_ || file == "-";
    has_files_ = has_files_ || (!file.empty() && file != "-");
  }
}

Console::~Console() { progress(""); }

void Console::progress(const std::string& doing) const {
  if (terminal_) std::cerr << "\r\033[K" << doing.substr(0, 79) << std::flush;
}

void Console::announce(const std::string& doing) const {
  if (terminal_) return progress(doing);
  std::cerr << "lockstep: " << inert(doing) << "\n";
}

void Console::print(const std::string& text) {
  if (!quiet_) write("-", inert(text));
}

void Console::write(const std::string& file, const std::string& text) {
  if (file.empty()) return;
  progress("");
  if (file != "-") return write_output(file, text);
  if (!has_files_) {
    lost_output_ = std::cout << text << std::flush ? 0 : errno;
    return finish();
  }
  const auto usual = std::signal(SIGPIPE, SIG_IGN);
  if (lost_output_ == 0 && !(std::cout << text << std::flush)) lost_output_ = errno;
  std::signal(SIGPIPE, usual);
}

void Console::finish() const {
  if (lost_output_ != 0)
    throw UsageError(fmt::format("could not write to standard output: {}", std::strerror(lost_output_)));
}

}  // namespace lockstep
