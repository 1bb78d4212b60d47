#include "harness/core/guard/file_guard.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <fstream>
#include <future>

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSocketVariable = "LOCKSTEP_FILES";
constexpr const char* kHeldVariable = "LOCKSTEP_FILES_HELD";  ///< spares the recorder its own hooks
constexpr const char* kSocketName = "files";

fs::path new_folder_for_copies() {
  std::string path = fs::temp_directory_path() / "lockstep-kept-XXXXXX";
  if (mkdtemp(path.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(), "could not make " + path);
  return fs::canonical(path);
}

int listen_in(const fs::path& folder) {
  // A socket's path is limited to 107 bytes, so it goes by way of the folder's descriptor.
  const int place = open(folder.c_str(), O_PATH | O_CLOEXEC);
  sockaddr_un address{.sun_family = AF_UNIX};
  fmt::format_to(std::begin(address.sun_path), "/proc/self/fd/{}/{}", place, kSocketName);
  const int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  const bool listens =
      bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0 && listen(listener, SOMAXCONN) == 0;
  const int problem = errno;
  close(place);
  if (!listens) throw std::system_error(problem, std::generic_category(), "could not listen in " + folder.string());
  return listener;
}

bool has_input(int descriptor) {
  pollfd wanted{.fd = descriptor, .events = POLLIN};
  return poll(&wanted, 1, 10) > 0 && (wanted.revents & POLLIN) != 0;
}

/// Kills each process that was started with this entry in its environment. Returns whether there was one.
bool kill_marked(const std::string& entry) {
  bool found = false;
  for (const fs::directory_entry& process : fs::directory_iterator("/proc")) {
    const pid_t id =
        std::atoi(process.path().filename().c_str());  // NOLINT(bugprone-unchecked-string-to-number-conversion)
    std::ifstream environment(process.path() / "environ");
    for (std::string variable; id > 0 && std::getline(environment, variable, '\0');)
      found = (variable == entry && kill(id, SIGKILL) == 0) || found;
  }
  return found;
}

}  // namespace

FileGuard::FileGuard(const fs::path& scratch)
    : scratch_(fs::canonical(scratch)), copies_(new_folder_for_copies()), journal_(copies_) {
  start_watchdog();
  socket_ = listen_in(scratch_);
  server_ = std::jthread([this](const std::stop_token& stop) {
    while (!stop.stop_requested()) serve_socket();
  });
}

FileGuard::~FileGuard() {
  server_ = {};
  close(socket_);
  kill(watchdog_, SIGKILL);
  wait_for_child(watchdog_);
  close(lifeline_);
  std::error_code holds_copies;
  fs::remove(copies_, holds_copies);
}

void FileGuard::start_watchdog() {
  std::array<int, 2> ends{-1, -1};
  if (pipe2(ends.data(), O_CLOEXEC) == 0) watchdog_ = fork();
  if (watchdog_ < 0) throw std::system_error(errno, std::generic_category(), "could not start a process");
  if (watchdog_ > 0) {
    close(ends[0]);
    lifeline_ = ends[1];
    return;
  }
  setsid();
  // The standard streams stay open, so that whoever reads them to their end finds the files restored.
  close(ends[1]);
  for (char none = 0; read(ends[0], &none, 1) != 0;) {
  }
  try {
    while (kill_marked(fmt::format("{}={}", kSocketVariable, (scratch_ / kSocketName).string()))) usleep(10'000);
    journal_.restore(/*trained=*/true);
    fs::remove_all(scratch_);
    fs::remove(copies_);
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
  }
  _exit(0);
}

bool FileGuard::permits(const Intent& intent) {
  const auto is_own = [&](const fs::path& path) {
    std::error_code unreachable;
    const std::string folder = fs::weakly_canonical(path.parent_path(), unreachable).string() + "/";
    return folder.starts_with(scratch_.string() + "/");
  };
  const std::scoped_lock lock(mutex_);
  if (begun_.empty() || (is_own(intent.path) && (intent.to.empty() || is_own(intent.to)))) return true;
  try {
    const bool early = !fs::exists(begun_);
    intent.to.empty() ? journal_.keep(intent.path, intent.change, early)
                      : journal_.keep_moved(intent.path, intent.to, early);
    return true;
  } catch (const std::exception& error) {
    failure_ = error.what();
    return false;
  }
}

/// A request is the digit of a FileChange, a path, a zero byte, and perhaps where the path is moved to.
void FileGuard::serve_socket() {
  if (!has_input(socket_)) return;
  const int connection = accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC);
  std::array<char, std::size_t{2} * (PATH_MAX + 2)> request{};
  if (recv(connection, request.data(), request.size() - 2, 0) > 1) {
    const std::string path = &request[1];
    const bool permitted = permits({static_cast<FileChange>(request[0] - '0'), path, &request.at(path.size() + 2)});
    send(connection, permitted ? "1" : "0", 1, MSG_NOSIGNAL);
  }
  close(connection);
}

Finished FileGuard::run_held(const std::function<Finished(Job)>& launch, Job job) {
  std::promise<int> made;
  std::future<Finished> finished = std::async(std::launch::async, [&] {
    const int held = hold_file_changes();
    made.set_value(held);
    if (held >= 0) job.variables.set(kHeldVariable, "1");
    return launch(job);
  });
  const int calls = made.get_future().get();
  while (finished.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
    if (has_input(calls)) answer_file_change(calls, [this](const Intent& intent) { return permits(intent); });
  }
  close(calls);
  return finished.get();
}

Finished FileGuard::run(const std::function<Finished(Job)>& launch, Job job, const fs::path& begun,
                        bool starts_processes) {
  job.variables.set(kSocketVariable, scratch_ / kSocketName);
  const auto restore = [&] {
    const std::scoped_lock lock(mutex_);
    try {
      journal_.restore(fs::exists(std::exchange(begun_, {})));
    } catch (const std::runtime_error& error) {
      throw Exhausted(error.what());
    }
  };
  {
    const std::scoped_lock lock(mutex_);
    begun_ = begun;
  }
  Finished finished{};
  try {
    finished = starts_processes ? run_held(launch, job) : launch(job);
  } catch (...) {
    restore();
    throw;
  }
  restore();
  if (!failure_.empty()) throw Exhausted(std::exchange(failure_, "") + ". Is there room in TMPDIR?");
  return finished;
}

}  // namespace lockstep
