#include "harness/core/upgrade/installation.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>

#include "harness/core/system/process.hpp"
#include "harness/core/system/shell.hpp"
#include "harness/core/system/usage_error.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

bool is_executable(const std::string& path) { return fs::is_regular_file(path) && access(path.c_str(), X_OK) == 0; }

Installation provided(const char* what, const std::string& flag, const std::string& name) {
  if (!checkout()) {
    throw UsageError(
        fmt::format("{} {} is not an existing {}, and only the launcher ./lockstep can install or build one", flag,
                    name, std::string_view(what) == "program" ? "build of lockstep" : "Python interpreter"));
  }
  const Finished made = run_process({*checkout() / "ci/provide", what, name}, {}, Errors::Shown);
  if (made.status != 0)
    throw UsageError(fmt::format("{} {} could not be set up; use a version from 2.8 on, or the path of an installation",
                                 flag, name));
  return {.name = name, .path = made.output.substr(0, made.output.rfind('\n'))};
}

}  // namespace

Installation Installation::program(const std::string& flag, const std::string& name) {
  const std::string help = is_executable(name) ? run_process({fs::absolute(name), "record", "--help"}).output : "";
  if (help.find("--overwrite") == std::string::npos) return provided("program", flag, name);
  if (help.find("--all-runs") == std::string::npos)
    throw UsageError(fmt::format(
        "{} is too old a build of lockstep to take probes; name its LibTorch, which is then built against", name));
  return {.name = name, .path = fs::absolute(name)};
}

Installation Installation::interpreter(const std::string& flag, const std::string& name) {
  for (const std::string& path : {name, name + "/bin/python"}) {
    if (is_executable(path)) return {.name = name, .path = fs::absolute(path)};
  }
  return provided("interpreter", flag, name);
}

Upgrade::Side Installation::side(const Trace& trace) const {
  Upgrade::Side found{.version = name};
  for (const char* field : {"libtorch", "torch"}) {
    if (const std::string* version = trace.header().env.find(field)) found.version = *version;
  }
  return found;
}

std::string upgrade_command(const Installation& from, const Installation& to, const std::vector<std::string>& rest) {
  return own_command({"upgrade", "--from", from.name, "--to", to.name}) + " " + quoted_for_shell(rest);
}

CaseResult result_of_upgrade(const std::function<void(CaseResult&)>& work) {
  const auto began = std::chrono::steady_clock::now();
  CaseResult result;
  try {
    work(result);
  } catch (const std::exception& error) {
    if (result.finding) {
      result.notes.push_back(
          fmt::format("The search for the operator, or the timing after it, failed. {}", error.what()));
    } else {
      result = {.verdict = Verdict::Error, .reason = error.what()};
    }
  }
  result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  return result;
}

}  // namespace lockstep
