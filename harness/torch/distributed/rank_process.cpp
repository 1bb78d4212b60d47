#include "harness/torch/distributed/rank_process.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <system_error>

#include "harness/core/system/process.hpp"

namespace lockstep {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  std::ranges::transform(strings, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

std::vector<std::string> environment_with(const Named<std::string>& variables) {
  std::vector<std::string> entries;
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (variables.find(text.substr(0, text.find('='))) == nullptr) entries.push_back(text);
  }
  return entries;
}

pid_t start(int rank, const Named<std::string>& variables, const std::vector<int>& inherited, int log) {
  // The child of a threaded process must not allocate, so all is made ready before the fork.
  std::vector<std::string> arguments{"lockstep", "--as-rank", std::to_string(rank)};  // for the process list
  std::vector<std::string> environment = environment_with(variables);
  environment.push_back(fmt::format("{}=1", kRankVariable));
  const std::vector<char*> argv = pointers_to(arguments);
  const std::vector<char*> envp = pointers_to(environment);
  const pid_t leader = getpid();

  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "could not start a rank");
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != leader) _exit(1);  // it died before the line above
  dup2(log, STDOUT_FILENO);
  dup2(log, STDERR_FILENO);
  for (const int descriptor : inherited) fcntl(descriptor, F_SETFD, 0);
  execve("/proc/self/exe", argv.data(), envp.data());
  _exit(127);
}

}  // namespace

RankProcess::RankProcess(int rank, const Named<std::string>& variables, const std::vector<int>& inherited)
    : log_(memfd_create("lockstep-rank", MFD_CLOEXEC)), pid_(start(rank, variables, inherited, log_.get())) {}

RankProcess::~RankProcess() {
  if (ended()) return;
  kill(pid_, SIGKILL);
  wait_for_child(pid_);
}

void RankProcess::refresh() {
  while (!ended()) {
    const std::optional<int> status = wait_for_child(pid_, WNOHANG | WUNTRACED | WCONTINUED);
    if (!status) return;
    stopped_ = WIFSTOPPED(*status);
    if (WIFEXITED(*status) || WIFSIGNALED(*status)) status_ = status;
  }
}

bool RankProcess::killed() const { return ended() && WIFSIGNALED(*status_); }

std::string RankProcess::fate() const {
  if (killed()) return fmt::format("was killed by signal {} ({})", WTERMSIG(*status_), strsignal(WTERMSIG(*status_)));
  if (ended()) return fmt::format("exited with status {}", WEXITSTATUS(*status_));
  return stopped_ ? "is stopped" : "is running";
}

std::string RankProcess::last_words(int lines) const {
  struct stat file{};
  fstat(log_.get(), &file);
  std::string tail(std::min<off_t>(file.st_size, 4096), '\0');
  tail.resize(std::max<ssize_t>(0, pread(log_.get(), tail.data(), tail.size(), file.st_size - std::ssize(tail))));
  tail.erase(tail.find_last_not_of('\n') + 1);
  for (std::size_t i = tail.size(); i-- > 0;) {
    if (tail[i] == '\n' && --lines == 0) return tail.substr(i + 1);
  }
  return tail.empty() ? "(none)" : tail;
}

}  // namespace lockstep
