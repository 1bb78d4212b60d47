#include "harness/core/guard/file_guard.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <climits>

#include "harness/core/system/sockets.hpp"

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

bool has_input(int descriptor) {
  pollfd wanted{.fd = descriptor, .events = POLLIN};
  return poll(&wanted, 1, 10) > 0 && (wanted.revents & POLLIN) != 0;
}

}  // namespace

FileGuard::FileGuard(const fs::path& scratch) : scratch_(fs::canonical(scratch)), copies_(new_folder_for_copies()) {
  start_watchdog();
  socket_ = listen_in(scratch_, kSocketName);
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
    std::vector<Journal> journals;
    for (const fs::directory_entry& folder : fs::directory_iterator(copies_)) journals.emplace_back(folder, locks_);
    std::ranges::stable_sort(journals, {}, &Journal::is_aside);
    for (Journal& journal : journals) journal.restore(/*trained=*/true);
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
  if (in_turn_ == nullptr || (is_own(intent.path) && (intent.to.empty() || is_own(intent.to)))) return true;
  try {
    const bool early = !fs::exists(in_turn_->begun_);
    Journal& journal = in_turn_->journal_;
    intent.to.empty() ? journal.keep(intent.path, intent.change, early)
                      : journal.keep_moved(intent.path, intent.to, early);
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

FileGuard::Run::Run(FileGuard& guard, const std::function<Finished(Job)>& launch, Job job, fs::path begun,
                    bool starts_processes)
    : guard_(&guard), begun_(std::move(begun)), journal_(guard.copies_ / std::to_string(++guard.runs_), guard.locks_) {
  ++guard.alive_;
  if (!try_to_take_turn()) {
    restore();
    throw Crowded{};  // NOLINT(bugprone-std-exception-baseclass): see Crowded
  }
  job.variables.set(kSocketVariable, guard.scratch_ / kSocketName);
  job.is_overdue = [this] { return stopped_.load(); };
  finished_ = std::async(std::launch::async, [&guard, launch, job = std::move(job), starts_processes] {
    return starts_processes ? guard.run_held(launch, job) : launch(job);
  });
}

FileGuard::Run::~Run() {
  if (!finished_.valid()) return;
  stop();
  finished_.wait();
  try {
    restore();
  } catch (const std::exception& error) {
    std::fputs(fmt::format("error: {}\n", error.what()).c_str(), stderr);
  }
}

bool FileGuard::Run::try_to_take_turn() {
  const std::scoped_lock lock(guard_->mutex_);
  Run* const other = std::exchange(guard_->in_turn_, this);
  if (other == this) return true;
  bool apart = true;
  try {
    if (other != nullptr) other->journal_.set_aside();
  } catch (const std::runtime_error&) {
    apart = false;
  }
  return journal_.bring_back() && apart;
}

void FileGuard::Run::take_turn() {
  if (!try_to_take_turn()) throw Crowded{};  // NOLINT(bugprone-std-exception-baseclass): see Crowded
}

bool FileGuard::Run::has_ended() const {
  return !finished_.valid() || finished_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void FileGuard::Run::restore() {
  try_to_take_turn();
  const std::scoped_lock lock(guard_->mutex_);
  guard_->in_turn_ = nullptr;
  const bool is_last = --guard_->alive_ == 0;
  try {
    journal_.restore(fs::exists(begun_));
  } catch (const std::runtime_error& error) {
    throw Exhausted(error.what());
  }
  if (is_last) guard_->locks_.release_all();
}

Finished FileGuard::Run::finish() {
  std::future<Finished> finished = std::move(finished_);
  finished.wait();
  restore();
  if (!guard_->failure_.empty()) throw Exhausted(std::exchange(guard_->failure_, "") + ". Is there room in TMPDIR?");
  return finished.get();
}

}  // namespace lockstep
