#include "harness/core/guard/journal.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <fstream>
#include <ranges>
#include <set>
#include <thread>

#include "harness/core/system/job.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndex = "index";
constexpr const char* kAside = "aside";
constexpr std::uintmax_t kDownloadBytes = 1'000'000;
constexpr std::chrono::minutes kLongestWait(10);
constexpr int kMostLinks = 40;

/// What a path named. All is zero if there was nothing.
struct Status {
  mode_t mode = 0;
  uid_t owner = 0;
  gid_t group = 0;
  ino_t inode = 0;
  nlink_t links = 0;
  off_t bytes = 0;
  std::int64_t seconds = 0;
  std::int64_t nanoseconds = 0;

  bool operator==(const Status&) const = default;
};

Status status_of(const fs::path& path) {
  struct stat found{};
  if (lstat(path.c_str(), &found) != 0) return {};
  return {found.st_mode,  found.st_uid,  found.st_gid,         found.st_ino,
          found.st_nlink, found.st_size, found.st_mtim.tv_sec, found.st_mtim.tv_nsec};
}

struct Entry {
  Status was;
  bool early = false;
  fs::path copy;
};

/// A path's first line says what it was. A second says that it was changed again once training had begun.
std::map<fs::path, Entry> read_index(const fs::path& folder) {
  std::map<fs::path, Entry> entries;
  std::ifstream index(folder / kIndex);
  fs::path path;
  for (Entry entry; index >> path >> entry.copy >> entry.early >> entry.was.mode >> entry.was.owner >>
                    entry.was.group >> entry.was.inode >> entry.was.links >> entry.was.bytes >> entry.was.seconds >>
                    entry.was.nanoseconds;) {
    entries.try_emplace(path, entry).first->second.early = entry.early;
  }
  // Whatever is in a new folder is new too, even if nobody heard it being made.
  for (auto& [inner, entry] : entries) {
    const auto outer = entries.find(inner.parent_path());
    if (outer != entries.end() && outer->second.was.mode == 0) entry.was = {};
  }
  return entries;
}

bool is_within(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(path, folder).in2 == folder.end();
}

/// Devices, shared memory and the caches of compilers.
bool is_exempt(const fs::path& path) {
  if (is_within(path, "/dev")) return !is_within(path.parent_path().parent_path(), "/dev/shm");
  if (is_within(path, "/proc") || is_within(path, "/sys")) return true;
  for (const char* variable : {"TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH",
                               "PYTHONPYCACHEPREFIX", "CCACHE_DIR"}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder == '/' && is_within(path, folder)) return true;
  }
  return std::ranges::any_of(path, [](const fs::path& part) {
    return part == "__pycache__" || part == ".triton" || part == ".nv" || part == "torch_extensions" ||
           part == "ccache" || part.native().starts_with("torchinductor_");
  });
}

/// The one name of an entry of a folder, whatever links led to that folder.
fs::path name_of(fs::path path) {
  if (!path.has_filename()) path = path.parent_path();
  std::error_code unreachable;
  const fs::path folder = fs::weakly_canonical(path.parent_path(), unreachable);
  return ((unreachable ? path.parent_path() : folder) / path.filename()).lexically_normal();
}

void put_back(const fs::path& path, const Entry& entry) {
  const Status& was = entry.was;
  const Status now = status_of(path);
  if (now == was || (S_ISDIR(was.mode) && S_ISDIR(now.mode))) return;
  // As a new file, which a writer that still has the old one open cannot reach; but not if it has other names too.
  std::error_code refused;
  if (now.inode != was.inode || was.links == 1) fs::remove_all(path, refused);
  if (S_ISDIR(was.mode)) {
    fs::create_directory(path);
  } else if (S_ISLNK(was.mode)) {
    return fs::copy_symlink(entry.copy, path);
  } else {
    std::ifstream source(entry.copy, std::ios::binary);
    std::ofstream target(path, std::ios::binary);
    if (was.bytes > 0) target << source.rdbuf();
    target.close();
    if (!source || !target || status_of(path).bytes != status_of(entry.copy).bytes)
      throw std::system_error(errno, std::generic_category());
  }
  // Only the owner may set these.
  std::ignore = chown(path.c_str(), was.owner, was.group);
  chmod(path.c_str(), was.mode & ALLPERMS);
  const std::array<timespec, 2> times{{{.tv_nsec = UTIME_OMIT}, {.tv_sec = was.seconds, .tv_nsec = was.nanoseconds}}};
  utimensat(AT_FDCWD, path.c_str(), times.data(), 0);
}

/// The new files that were made before training, if they are as large as a download.
std::set<fs::path> downloads_in(const std::map<fs::path, Entry>& entries) {
  std::set<fs::path> early;
  std::uintmax_t bytes = 0;
  for (const auto& [path, entry] : entries) {
    const Status now = status_of(path);
    if (entry.was.mode != 0 || !entry.early || now.mode == 0 || S_ISDIR(now.mode)) continue;
    early.insert(path);
    bytes += S_ISREG(now.mode) ? now.bytes : 0;
  }
  return bytes >= kDownloadBytes ? early : std::set<fs::path>();
}

bool has_any_within(const fs::path& path, const std::set<fs::path>& files) {
  const auto next = files.lower_bound(path);
  return next != files.end() && is_within(*next, path);
}

/// As mkdtemp and mkstemp make it. No other run knows its name, and a thread of a waiting one may need it.
bool is_private(const fs::path& path) {
  std::error_code unreachable;
  return (status_of(path).mode & (S_IRWXG | S_IRWXO)) == 0 &&
         fs::equivalent(path.parent_path(), fs::temp_directory_path(), unreachable);
}

}  // namespace

PathLocks::PathLocks() : descriptor_(open("/dev/null", O_RDWR | O_CLOEXEC)) {}

PathLocks::~PathLocks() { close(descriptor_); }

void PathLocks::release_all() const {
  struct flock all{.l_type = F_UNLCK};
  fcntl(descriptor_, F_OFD_SETLK, &all);
}

/// Each path has one byte of /dev/null as its lock, which needs no file that could be left behind.
void PathLocks::lock(const fs::path& path) const {
  struct flock byte{.l_type = F_WRLCK, .l_start = static_cast<off_t>(fs::hash_value(path) >> 2), .l_len = 1};
  const auto end = std::chrono::steady_clock::now() + kLongestWait;
  while (fcntl(descriptor_, F_OFD_SETLK, &byte) != 0 && errno == EAGAIN) {
    if (is_interrupted() || std::chrono::steady_clock::now() > end)
      throw std::runtime_error("the training of another diff is changing it");
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

Journal::Journal(fs::path folder, const PathLocks& locks) : folder_(std::move(folder)), locks_(&locks) {
  fs::create_directory(folder_);
}

void Journal::keep_one(const fs::path& path, bool early) {
  const auto known = kept_.find(path);
  if (is_exempt(path) || (known != kept_.end() && (early || !known->second))) return;
  const fs::path copy = folder_ / std::to_string(kept_.size());
  try {
    locks_->lock(path);
    const Status was = status_of(path);
    if (was.mode != 0 && !S_ISREG(was.mode) && !S_ISDIR(was.mode) && !S_ISLNK(was.mode)) return;
    if (known == kept_.end() && was.mode != 0 && !S_ISDIR(was.mode))
      fs::copy(path, copy, fs::copy_options::copy_symlinks | fs::copy_options::overwrite_existing);
    std::ofstream index(folder_ / kIndex, std::ios::app);
    index << path << ' ' << copy
          << fmt::format(" {:d} {} {} {} {} {} {} {} {}\n", early, was.mode, was.owner, was.group, was.inode, was.links,
                         was.bytes, was.seconds, was.nanoseconds);
    if (!index.flush()) throw std::system_error(errno, std::generic_category());
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(
        fmt::format("could not keep a copy of {}, which the training changes: {}", path.string(), error.what()));
  }
  kept_[path] = early;
}

void Journal::keep(const fs::path& given, FileChange change, bool early) {
  if (is_exempt(given.lexically_normal())) return;
  fs::path path = name_of(given);
  std::error_code unreadable;
  for (int links = 0; change == FileChange::Write && links < kMostLinks && !is_exempt(path); ++links) {
    const fs::path target = fs::read_symlink(path, unreadable);
    if (unreadable) break;
    path = name_of(path.parent_path() / target);
  }
  const mode_t mode = status_of(path).mode;
  const bool fails = S_ISDIR(mode)
                         ? change != FileChange::Remove || !fs::is_empty(path, unreadable)
                         : (change == FileChange::Add && mode != 0) || (change == FileChange::Remove && mode == 0);
  if (!fails) keep_one(path, early);
}

void Journal::keep_moved(const fs::path& from, const fs::path& to, bool early) {
  const fs::path source = name_of(from);
  const fs::path target = name_of(to);
  if (status_of(source).mode == 0) return;
  keep_one(source, early);
  keep_one(target, early);
  if (!S_ISDIR(status_of(source).mode) || (is_exempt(source) && is_exempt(target))) return;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(source)) {
    keep_one(entry.path(), early);
    keep_one(target / entry.path().lexically_relative(source), early);
  }
}

/// A file is moved and not copied, so that whoever has it open goes on with the same. It stays in its file system.
void Journal::set_aside() {
  const std::map<fs::path, Entry> entries = read_index(folder_);
  const std::set<fs::path> downloads = downloads_in(entries);
  std::ofstream moves(folder_ / kAside);
  fs::path settled;  // with all that is within it
  for (const auto& [path, entry] : entries) {
    const Status now = status_of(path);
    if (now == entry.was || (S_ISDIR(now.mode) && S_ISDIR(entry.was.mode)) ||
        (!settled.empty() && is_within(path, settled)) || has_any_within(path, downloads))
      continue;
    if (entry.was.mode == 0) settled = path;
    if (entry.was.mode == 0 && is_private(path)) continue;
    const std::string name = fmt::format(".lockstep-{}-{}-{}", getpid(), folder_.filename().string(),
                                         std::distance(entries.begin(), entries.find(path)));
    std::error_code failure;
    for (const fs::path& place : {folder_, path.parent_path()}) {
      const fs::path aside = now.mode == 0 ? fs::path() : place / name;
      if (!(moves << path << ' ' << aside << '\n').flush())
        throw std::system_error(errno, std::generic_category(), "could not write to " + folder_.string());
      if (now.mode != 0) fs::rename(path, aside, failure);
      if (!failure) break;
    }
    if (failure) throw std::system_error(failure, "could not move " + path.string());
    if (entry.was.mode != 0) put_back(path, entry);
  }
}

bool Journal::is_aside() const { return fs::exists(folder_ / kAside); }

bool Journal::bring_back() {
  std::vector<std::pair<fs::path, fs::path>> moves;
  std::ifstream listed(folder_ / kAside);
  for (fs::path path, aside; listed >> path >> aside;) moves.emplace_back(path, aside);
  bool all = true;
  for (const auto& [path, aside] : moves | std::views::reverse) {
    if (!aside.empty() && status_of(aside).mode == 0) continue;  // it was noted, and then not moved there
    std::error_code failure;
    fs::remove(path, failure);
    if (!aside.empty()) fs::rename(aside, path, failure);
    all = all && !failure;
    if (!aside.empty()) fs::remove_all(aside, failure);
  }
  fs::remove(folder_ / kAside);
  return all;
}

void Journal::restore(bool trained) {
  bring_back();
  const std::map<fs::path, Entry> entries = read_index(folder_);
  const std::set<fs::path> downloads = downloads_in(entries);
  // New files go first, which makes room. A folder goes only if it is empty by then.
  for (const auto& [path, entry] : entries | std::views::reverse) {
    std::error_code gone_or_in_use;
    if (entry.was.mode != 0 || !trained || has_any_within(path, downloads)) continue;
    is_private(path) ? fs::remove_all(path, gone_or_in_use) : fs::remove(path, gone_or_in_use);  // it may hold sockets
  }
  std::string failures;
  for (const auto& [path, entry] : entries) {
    try {
      if (entry.was.mode != 0) put_back(path, entry);
    } catch (const std::runtime_error& error) {
      failures += fmt::format("\n{} ({}); its copy is {}", path.string(), error.what(), entry.copy.string());
    }
  }
  if (!failures.empty()) throw std::runtime_error("could not put back what the training changed:" + failures);
  fs::remove(folder_ / kIndex);
  fs::remove_all(folder_);
}

}  // namespace lockstep
