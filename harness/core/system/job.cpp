#include "harness/core/system/job.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <thread>

namespace lockstep {
namespace {

volatile std::sig_atomic_t held_signal = 0;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

constexpr const char* kJobVariable = "LOCKSTEP_JOB";

bool has_mark(pid_t process, const std::string& mark) {
  std::ifstream environment("/proc/" + std::to_string(process) + "/environ");
  for (std::string variable; std::getline(environment, variable, '\0');) {
    if (variable == mark) return true;
  }
  return false;
}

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
/// process instead, a generation at a time. Several jobs may be alive, whose processes are known by their environment.
class Reaper {
 public:
  Reaper(const Job& job, int output, int input) {
    const std::scoped_lock lock(jobs().mutex);
    if (jobs().shells.empty()) jobs().strangers = children();
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    Named<std::string> variables = job.variables;
    variables.set(kJobVariable, job.log);
    shell_ = start_process({"sh", "-c", job.command}, variables, Errors::Captured, output, input);
    jobs().shells[shell_] = std::string(kJobVariable).append("=").append(job.log);
  }
  Reaper(const Reaper&) = delete;
  Reaper& operator=(const Reaper&) = delete;
  ~Reaper() {
    const std::scoped_lock lock(jobs().mutex);
    jobs().shells.erase(shell_);
    for (std::vector<pid_t> left; !(left = own_children()).empty();) {
      for (const pid_t child : left) kill(child, SIGKILL);
      for (const pid_t child : left) wait_for_child(child);
    }
    prctl(PR_SET_CHILD_SUBREAPER, jobs().shells.empty() ? 0 : 1);
  }

  [[nodiscard]] pid_t shell() const { return shell_; }

 private:
  struct Jobs {
    std::mutex mutex;
    std::map<pid_t, std::string> shells;  ///< with their marks
    std::vector<pid_t> strangers;         ///< a test suite may have children of its own
  };

  static Jobs& jobs() {
    static Jobs alive;
    return alive;
  }

  static std::vector<pid_t> own_children() {
    std::vector<pid_t> found = children();
    std::erase_if(found, [](pid_t child) {
      return std::ranges::count(jobs().strangers, child) > 0 ||
             std::ranges::any_of(jobs().shells, [&](const auto& other) {
               return other.first == child || has_mark(child, other.second);
             });
    });
    return found;
  }

  pid_t shell_;
};

std::string end_of(const std::filesystem::path& log) {
  constexpr std::streamoff kMostBytes = 4096;
  std::ifstream stream(log, std::ios::binary | std::ios::ate);
  stream.seekg(std::max<std::streamoff>(0, stream.tellg() - kMostBytes));
  return {std::istreambuf_iterator<char>(stream), {}};
}

/// Only its end is ever shown.
void keep_short(const std::filesystem::path& log) {
  constexpr std::uintmax_t kMostBytes = 1'000'000;
  std::error_code gone;
  if (std::filesystem::file_size(log, gone) <= kMostBytes || gone) return;
  const std::string end = end_of(log);
  std::filesystem::resize_file(log, 0, gone);
  std::ofstream(log, std::ios::binary | std::ios::app) << end;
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

bool kill_marked(const std::string& mark) {
  bool found = false;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const pid_t process =
        std::atoi(entry.path().filename().c_str());  // NOLINT(bugprone-unchecked-string-to-number-conversion)
    found = (process > 0 && has_mark(process, mark) && kill(process, SIGKILL) == 0) || found;
  }
  return found;
}

Finished run_job(const Job& job) {
  const int input = open("/dev/null", O_RDONLY | O_CLOEXEC);
  const int output = open(job.log.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0600);
  const Reaper reaper(job, output, input);
  close(input);
  std::optional<int> status;
  while (!std::filesystem::exists(job.done) && !(status = wait_for_child(reaper.shell(), WNOHANG))) {
    throw_if_interrupted();
    if (job.is_overdue()) return {.status = 1, .output = end_of(job.log)};
    keep_short(job.log);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  throw_if_interrupted();
  return {.status = std::filesystem::exists(job.done) ? 0 : shell_status(*status), .output = end_of(job.log)};
}

}  // namespace lockstep
