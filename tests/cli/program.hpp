#pragma once

#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <nlohmann/json.hpp>
#include <string>

#include "tests/paths.hpp"
#include "tests/scratch_folder.hpp"

namespace lockstep {

struct Exited {
  int status = -1;  ///< as a shell gives it
  std::string out;
  std::string err;
  long peak_kilobytes = 0;

  [[nodiscard]] nlohmann::json first_case() const { return nlohmann::json::parse(out)["cases"][0]; }
};

/// A shell command, running in a scratch folder in which `./lockstep` is the program.
class Shell {
 public:
  explicit Shell(const std::string& command) {
    std::filesystem::create_symlink(kProgram, folder.path() / "lockstep");
    std::string line = "cd '" + folder.path().string() + "' && exec >.out 2>.err && " + command;
    std::string shell = "sh";
    std::string flag = "-c";
    const std::array<char*, 4> arguments{shell.data(), flag.data(), line.data(), nullptr};
    EXPECT_EQ(posix_spawnp(&pid, "sh", nullptr, nullptr, arguments.data(), environ), 0);
  }

  Exited wait() const {
    int status = 0;
    rusage usage{};
    wait4(pid, &status, 0, &usage);
    return {.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
            .out = folder.read(".out"),
            .err = folder.read(".err"),
            .peak_kilobytes = usage.ru_maxrss};
  }

  ScratchFolder folder;
  pid_t pid = 0;
};

inline Exited run(const std::string& arguments) { return Shell("exec ./lockstep " + arguments).wait(); }

}  // namespace lockstep
