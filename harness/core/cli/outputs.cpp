#include "harness/core/cli/outputs.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <regex>

#include "harness/core/system/files.hpp"
#include "harness/core/trace/layout.hpp"
#include "harness/core/trace/writer.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

/// Behind any links, also to a file that is not there.
fs::path place_of(const fs::path& file) {
  constexpr int kMostLinks = 40;
  fs::path place = fs::absolute(file);
  for (int link = 0; link < kMostLinks && fs::is_symlink(place); ++link)
    place = place.parent_path() / fs::read_symlink(place);
  return fs::weakly_canonical(place);
}

/// A pipe, a device, or another name of an open descriptor, whatever that leads to.
bool is_stream(const std::string& file) {
  return file == "-" || file.starts_with("/dev/std") || file.starts_with("/dev/fd/") || file.starts_with("/proc/") ||
         fs::is_other(file);
}

/// If not, as for a file that is mounted alone, the file is emptied and later written in place.
bool removed(const std::string& file) {
  std::error_code problem;
  fs::remove(place_of(file), problem);
  return !problem;
}

void discard(const std::string& file) {
  if (!is_stream(file) && !removed(file)) fs::resize_file(file, 0);
}

bool is_or_holds(const std::string& input, const std::string& output) {
  std::error_code missing;
  if (!fs::exists(input, missing) && missing) return false;  // a command may be too long for a path
  if (fs::equivalent(input, output, missing) || place_of(input) == place_of(output)) return true;
  const fs::path within = place_of(output).lexically_relative(place_of(input));
  return fs::exists(fs::path(input) / layout::kHeader, missing) && !within.empty() &&
         is_part_of_a_trace(*within.begin());
}

/// Why the command may not write this file; empty if it may.
std::string objection_to(const std::string& file, const Command& command) {
  if (file == "-") return "";
  if (fs::is_directory(file)) return "is a folder; name a file";
  if (access((fs::exists(file) ? fs::path(file) : place_of(file).parent_path()).c_str(), W_OK) != 0)
    return fmt::format("cannot be written: {}", std::strerror(errno));
  std::vector inputs{command.history, command.script, command.from, command.to};
  if (command.verb == "report" || command.verb == "replay")
    std::ranges::copy(command.patterns, std::back_inserter(inputs));
  for (const std::string& input : inputs) {
    if (!input.empty() && !is_stream(file) && is_or_holds(input, file))
      return fmt::format("would overwrite {}{}, which this command reads; name another file",
                         input == command.history ? "the history " : "", input);
  }
  return "";
}

}  // namespace

void claim_outputs(const Command& command) {
  Named<std::string> flags;  // by the file that they name
  std::string refusal;
  for (const auto& [flag, file] : {std::pair{"--json", command.json},
                                   {"--junit", command.junit},
                                   {"--html", command.html},
                                   {"--markdown", command.markdown},
                                   {"--export", command.exported}}) {
    if (file.empty()) continue;
    // The other files go all the same.
    if (const std::string objection = objection_to(file, command); !objection.empty()) {
      refusal = fmt::format("{} {} {}", flag, file, objection);
      continue;
    }
    const std::string place = is_stream(file) ? file : place_of(file).string();
    if (const std::string* other = flags.find(place))
      refusal = fmt::format("{} and {} both name {}; give each a file of its own", *other, flag, file);
    flags.set(place, flag);
    discard(file);
  }
  if (!refusal.empty()) throw UsageError(refusal);
}

void discard_earlier_results(const std::vector<std::string>& arguments) {
  // The user may have meant a file as an input, so only what a judging verb wrote goes.
  if (arguments.empty() || arguments.front() == "report") return;
  const std::regex flag("--(json|junit|html|export)(=(.+))?");
  const std::regex ours(
      R"x(^(\{\s+"version": \d+,\s+"(environment|series)"|\{\s+"context"|<\?xml[^>]*>\s<testsuites>\s<testsuite name="lockstep"|<!doctype html>\s<html lang=en>))x");
  for (std::size_t i = 0; i < arguments.size() && arguments[i] != "--"; ++i) {
    std::smatch found;
    if (!std::regex_match(arguments[i], found, flag) || (!found[2].matched && i + 1 == arguments.size())) continue;
    const std::string file = found[2].matched ? found.str(3) : arguments[i + 1];
    if (is_stream(file) || access(file.c_str(), W_OK) != 0) continue;
    std::array<char, 128> start{};
    std::ifstream(file).read(start.data(), start.size() - 1);
    if (std::regex_search(start.data(), ours)) discard(file);
  }
}

void write_output(const std::string& file, const std::string& text) {
  if (!is_stream(file) && removed(file)) return replace_file(place_of(file), {text});
  if (std::ofstream(file) << text << std::flush) return;
  const int problem = errno;
  discard(file);
  throw std::system_error(problem, std::generic_category(), "could not write " + file);
}

}  // namespace lockstep
