#include "harness/system/process.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <system_error>

namespace lockstep {

Finished run_process(const std::vector<std::string>& arguments, const Named<std::string>& variables, Errors errors) {
  // The child of a threaded process must not allocate, so env(1) sets the variables.
  std::vector<std::string> words{"env"};
  for (const auto& [name, value] : variables) words.push_back(std::string(name).append("=").append(value));
  words.insert(words.end(), {"sh", "-c", R"(exec "$@")", "sh"});  // since env would take a path with = for a variable
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);

  std::array<int, 2> ends{};
  const pid_t child = pipe2(ends.data(), O_CLOEXEC) == 0 ? fork() : -1;
  if (child < 0) throw std::system_error(errno, std::generic_category(), "could not start " + arguments.front());
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(ends[1], STDOUT_FILENO);
    if (errors == Errors::Captured) dup2(ends[1], STDERR_FILENO);
    execv("/usr/bin/env", pointers.data());
    _exit(127);
  }
  close(ends[1]);
  Finished finished{};
  std::array<char, 4096> buffer{};
  for (ssize_t count = 0; (count = read(ends[0], buffer.data(), buffer.size())) > 0;)
    finished.output.append(buffer.data(), count);
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  finished.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  return finished;
}

}  // namespace lockstep
