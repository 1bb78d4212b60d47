#include "harness/torch/cli/console.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>

namespace lockstep {
namespace {

/// Looks without opening, so that an earlier result stays until there is a new one.
void require_writable(const std::string& flag, const std::string& file) {
  if (file == "-") return;
  const std::filesystem::path path = std::filesystem::absolute(file);
  if (std::filesystem::is_directory(path)) throw UsageError(fmt::format("{} {} is a folder; name a file", flag, file));
  if (access((std::filesystem::exists(path) ? path : path.parent_path()).c_str(), W_OK) != 0) {
    throw UsageError(fmt::format("{} {} cannot be written: {}", flag, file, std::strerror(errno)));
  }
}

}  // namespace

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
  Named<std::string> flags;  // by the file that they name
  const auto claim = [&](const char* flag, const std::string& file) {
    const std::string place =
        file == "-" ? file : std::filesystem::weakly_canonical(std::filesystem::absolute(file)).string();
    if (const std::string* other = flags.find(place))
      throw UsageError(fmt::format("{} and {} both name {}; give each a file of its own", *other, flag, file));
    flags.set(place, flag);
  };
  if (!command.history.empty()) claim("the history", command.history);
  for (const auto& [flag, file] : {std::pair{"--json", command.json},
                                   {"--junit", command.junit},
                                   {"--html", command.html},
                                   {"--markdown", command.markdown},
                                   {"--export", command.exported}}) {
    if (file.empty()) continue;
    require_writable(flag, file);
    claim(flag, file);
    quiet_ = quiet_ || file == "-";
  }
}

Console::~Console() { progress(""); }

void Console::progress(const std::string& doing) const {
  if (terminal_) std::cerr << "\r\033[K" << doing.substr(0, 79) << std::flush;
}

void Console::print(const std::string& text) const {
  if (!quiet_) write("-", inert(text));
}

void Console::write(const std::string& file, const std::string& text) const {
  if (file.empty()) return;
  progress("");
  std::ofstream opened;
  if (file != "-") opened.open(file);
  if (!((file == "-" ? std::cout : opened) << text << std::flush)) {
    throw UsageError(
        fmt::format("could not write to {}: {}", file == "-" ? "standard output" : file, std::strerror(errno)));
  }
}

}  // namespace lockstep
