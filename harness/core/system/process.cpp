#include "harness/core/system/process.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <regex>
#include <system_error>

#include "harness/core/system/openmp.hpp"

namespace lockstep {
namespace {

/// False at the end.
bool read_more(int descriptor, std::string& text) {
  std::array<char, 4096> buffer{};
  const ssize_t count = read(descriptor, buffer.data(), buffer.size());
  if (count > 0) text.append(buffer.data(), count);
  return count > 0;
}

}  // namespace

pid_t start_process(const std::vector<std::string>& arguments, const Named<std::string>& variables, Errors errors,
                    int output, std::optional<int> input) {
  // The child of a threaded process must not allocate, so env(1) sets the variables.
  std::vector<std::string> words{"env"};
  for (const auto& [name, value] : variables) words.push_back(std::string(name).append("=").append(value));
  words.insert(words.end(), {"sh", "-c", R"(exec "$@")", "sh"});  // since env would take a path with = for a variable
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);

  const pid_t child = output >= 0 ? fork() : -1;
  if (child < 0) throw std::system_error(errno, std::generic_category(), "could not start " + arguments.front());
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (input) dup2(*input, STDIN_FILENO);
    dup2(output, STDOUT_FILENO);
    if (errors == Errors::Captured) dup2(output, STDERR_FILENO);
    execv("/usr/bin/env", pointers.data());
    _exit(127);
  }
  close(output);
  return child;
}

std::optional<int> wait_for_child(pid_t child, int options) {
  int status = 0;
  if (waitpid(child, &status, options) != child) return std::nullopt;
  if (WIFEXITED(status) || WIFSIGNALED(status)) remove_openmp_file(child);
  return status;
}

int shell_status(int status) { return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status); }

Finished run_process(const std::vector<std::string>& arguments, const Named<std::string>& variables, Errors errors) {
  std::array<int, 2> ends{-1, -1};
  const pid_t child = start_process(arguments, variables, errors, pipe2(ends.data(), O_CLOEXEC) == 0 ? ends[1] : -1);
  Finished finished{};
  while (read_more(ends[0], finished.output)) {
  }
  close(ends[0]);
  finished.status = shell_status(wait_for_child(child).value_or(0));
  return finished;
}

std::string last_words(const std::string& output) {
  constexpr std::size_t kMostBytes = 1500;
  // After a rank has failed, torchrun says so at length, which would crowd out the rank's own traceback.
  std::string_view words = output;
  if (const std::size_t launcher = words.rfind(" failed (exitcode: "); launcher != std::string_view::npos) {
    const std::size_t line = words.rfind('\n', std::min(launcher, words.rfind("] Sending process ", launcher)));
    if (line != std::string_view::npos && words.rfind("Traceback", line) != std::string_view::npos)
      words = words.substr(0, line + 1);
  }
  return std::string(words.substr(words.size() - std::min(words.size(), kMostBytes)));
}

bool tells_of_exhaustion(const std::string& output) {
  static const std::regex kExhausted(
      "No space left|quota exceeded|File too large|[Oo]ut of memory|MemoryError|t allocate memory|bad_alloc");
  return std::regex_search(output, kExhausted);
}

void require_success(const Finished& run, const std::string& who) {
  if (run.status == 0) return;
  const std::string message = who + " ended with status " + std::to_string(run.status) + ":\n" + last_words(run.output);
  if (run.status == 128 + SIGKILL || tells_of_exhaustion(message)) throw Exhausted(message);
  throw std::runtime_error(message);
}

Conversation::Conversation(const std::vector<std::string>& arguments) {
  std::array<int, 2> ends{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  socket_ = ends[0];
  child_ = start_process(arguments, {}, Errors::Captured, ends[1], ends[1]);
}

Conversation::~Conversation() {
  kill(child_, SIGKILL);
  wait_for_child(child_);
  close(socket_);
}

// If the program has ended, `await` says so.
void Conversation::say(const std::string& line) const {
  send(socket_, (line + "\n").data(), line.size() + 1, MSG_NOSIGNAL);
}

std::optional<std::string> Conversation::await(const std::string& prefix) {
  while (true) {
    const std::size_t end = output_.find('\n', heard_);
    if (end == std::string::npos) {
      if (!read_more(socket_, output_)) return std::nullopt;
      continue;
    }
    const std::string line = output_.substr(heard_, end - heard_);
    heard_ = end + 1;
    if (line.starts_with(prefix)) return line.substr(prefix.size());
  }
}

}  // namespace lockstep
