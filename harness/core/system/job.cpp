#include "harness/core/system/job.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <sstream>
#include <thread>

namespace lockstep {
namespace {

volatile std::sig_atomic_t held_signal = 0;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

std::vector<pid_t> children() {
  std::vector<pid_t> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    std::string status;
    std::getline(std::ifstream(entry.path() / "stat"), status, '\0');
    const std::size_t name_end = status.rfind(')');
    if (name_end == std::string::npos) continue;
    char state = 0;
    pid_t parent = 0;
    std::istringstream(status.substr(name_end + 1)) >> state >> parent;
    if (parent == getpid()) found.push_back(std::stoi(status));
  }
  return found;
}

/// Launchers put their workers into sessions of their own, so no one signal reaches them all. Orphans come to this
/// process instead, a generation at a time.
class Reaper {
 public:
  Reaper() { prctl(PR_SET_CHILD_SUBREAPER, 1); }
  Reaper(const Reaper&) = delete;
  Reaper& operator=(const Reaper&) = delete;
  ~Reaper() {
    for (std::vector<pid_t> left; !(left = new_children()).empty();) {
      for (const pid_t child : left) kill(child, SIGKILL);
      for (const pid_t child : left) wait_for_child(child);
    }
    prctl(PR_SET_CHILD_SUBREAPER, 0);
  }

 private:
  [[nodiscard]] std::vector<pid_t> new_children() const {
    std::vector<pid_t> found = children();
    std::erase_if(found, [this](pid_t child) { return std::ranges::count(earlier_, child) > 0; });
    return found;
  }

  std::vector<pid_t> earlier_ = children();  ///< a test suite may have some of its own
};

std::string end_of(const std::filesystem::path& log) {
  constexpr std::streamoff kMostBytes = 4096;
  std::ifstream stream(log, std::ios::binary | std::ios::ate);
  stream.seekg(std::max<std::streamoff>(0, stream.tellg() - kMostBytes));
  return {std::istreambuf_iterator<char>(stream), {}};
}

}  // namespace

HeldSignals::HeldSignals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction hold{};
    hold.sa_handler = [](int which) { held_signal = which; };
    struct sigaction usual{};
    sigaction(signal, nullptr, &usual);
    if (usual.sa_handler != SIG_IGN) sigaction(signal, &hold, nullptr);  // as under nohup
    usual_.emplace_back(signal, usual);
  }
}

HeldSignals::~HeldSignals() {
  for (const auto& [signal, usual] : usual_) sigaction(signal, &usual, nullptr);
}

bool is_interrupted() { return held_signal != 0; }

void throw_if_interrupted() {
  if (held_signal != 0) throw Interrupted{held_signal};  // NOLINT(bugprone-std-exception-baseclass): see Interrupted
}

Finished run_job(const Job& job) {
  const Reaper reaper;
  const int input = open("/dev/null", O_RDONLY | O_CLOEXEC);
  const int output = open(job.log.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  const pid_t shell = start_process({"sh", "-c", job.command}, job.variables, Errors::Captured, output, input);
  close(input);
  std::optional<int> status;
  while (!std::filesystem::exists(job.done) && !(status = wait_for_child(shell, WNOHANG))) {
    throw_if_interrupted();
    if (job.is_overdue()) return {.status = 1, .output = end_of(job.log)};
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  throw_if_interrupted();
  return {.status = std::filesystem::exists(job.done) ? 0 : shell_status(*status), .output = end_of(job.log)};
}

}  // namespace lockstep
