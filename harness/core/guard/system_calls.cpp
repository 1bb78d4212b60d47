#include "harness/core/guard/system_calls.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <vector>

namespace lockstep {
namespace {

constexpr int kNone = -1;
constexpr std::uint32_t kWriting = O_WRONLY | O_RDWR | O_CREAT | O_TRUNC;
#ifdef __x86_64__
constexpr std::uint32_t kArchitecture = AUDIT_ARCH_X86_64;
#else
constexpr std::uint32_t kArchitecture = AUDIT_ARCH_AARCH64;
#endif

/// The places of a path, and of the descriptor of the folder that it starts from, among a call's arguments.
struct PathArgument {
  int path = kNone;
  int folder = kNone;
};

struct SystemCall {
  std::uint32_t number;
  FileChange change;
  PathArgument first;
  PathArgument second;  ///< where a rename goes, or the new name of a hard link
  int flags = kNone;    ///< if it changes the file only under some
};

constexpr auto kSystemCalls = std::to_array<SystemCall>({
    {SYS_openat, FileChange::Write, {1, 0}, {}, 2},
    {SYS_truncate, FileChange::Write, {0}},
    {SYS_fchmodat, FileChange::Write, {1, 0}},
    {SYS_linkat, FileChange::Write, {1, 0}, {3, 2}},
    {SYS_mkdirat, FileChange::Add, {1, 0}},
    {SYS_symlinkat, FileChange::Add, {2, 1}},
    {SYS_unlinkat, FileChange::Remove, {1, 0}},
    {SYS_renameat, FileChange::Remove, {1, 0}, {3, 2}},
    {SYS_renameat2, FileChange::Remove, {1, 0}, {3, 2}},
#ifdef __x86_64__
    {SYS_open, FileChange::Write, {0}, {}, 1},
    {SYS_creat, FileChange::Write, {0}},
    {SYS_chmod, FileChange::Write, {0}},
    {SYS_link, FileChange::Write, {0}, {1}},
    {SYS_mkdir, FileChange::Add, {0}},
    {SYS_symlink, FileChange::Add, {1}},
    {SYS_unlink, FileChange::Remove, {0}},
    {SYS_rmdir, FileChange::Remove, {0}},
    {SYS_rename, FileChange::Remove, {0}, {1}},
#endif
});

std::vector<sock_filter> filter_program() {
  const auto load = [](std::size_t offset) {
    return sock_filter{BPF_LD | BPF_W | BPF_ABS, 0, 0, static_cast<std::uint32_t>(offset)};
  };
  const sock_filter allow{BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW};
  const sock_filter hold{BPF_RET | BPF_K, 0, 0, SECCOMP_RET_USER_NOTIF};
  std::vector<sock_filter> program{load(offsetof(seccomp_data, arch)),
                                   {BPF_JMP | BPF_JEQ | BPF_K, 1, 0, kArchitecture},
                                   allow,
                                   load(offsetof(seccomp_data, nr))};
  for (const SystemCall& call : kSystemCalls) {
    if (call.flags == kNone) {
      program.insert(program.end(), {{BPF_JMP | BPF_JEQ | BPF_K, 0, 1, call.number}, hold});
    } else {
      program.insert(program.end(), {{BPF_JMP | BPF_JEQ | BPF_K, 0, 4, call.number},
                                     load(offsetof(seccomp_data, args) + (call.flags * sizeof(std::uint64_t))),
                                     {BPF_JMP | BPF_JSET | BPF_K, 0, 1, kWriting},
                                     hold,
                                     allow});
    }
  }
  program.push_back(allow);
  return program;
}

/// Empty if the caller's memory cannot be read.
std::filesystem::path path_in(const seccomp_notif& call, PathArgument argument) {
  const auto value = [&](int place) { return call.data.args[place]; };
  std::array<char, PATH_MAX + 1> text{};
  const int memory = open(fmt::format("/proc/{}/mem", call.pid).c_str(), O_RDONLY | O_CLOEXEC);
  const ssize_t count = pread(memory, text.data(), PATH_MAX, static_cast<off_t>(value(argument.path)));
  close(memory);
  if (count <= 0 || text[0] == 0) return {};
  const int folder = argument.folder == kNone ? AT_FDCWD : static_cast<int>(value(argument.folder));
  std::error_code closed;
  const std::filesystem::path path =
      std::filesystem::read_symlink(
          folder == AT_FDCWD ? fmt::format("/proc/{}/cwd", call.pid) : fmt::format("/proc/{}/fd/{}", call.pid, folder),
          closed) /
      text.data();
  return path.is_absolute() ? path : "";
}

bool goes_ahead(const seccomp_notif& call, const std::function<bool(const Intent&)>& permits) {
  const SystemCall& kind = *std::ranges::find(kSystemCalls, call.data.nr, &SystemCall::number);
  const std::filesystem::path first = path_in(call, kind.first);
  const std::filesystem::path second = kind.second.path == kNone ? "" : path_in(call, kind.second);
  if (kind.change == FileChange::Remove) return first.empty() || permits({kind.change, first, second});
  return (first.empty() || permits({kind.change, first})) && (second.empty() || permits({FileChange::Add, second}));
}

}  // namespace

int hold_file_changes() {
  std::vector<sock_filter> program = filter_program();
  const sock_fprog filter{.len = static_cast<std::uint16_t>(program.size()), .filter = program.data()};
  // Only from Linux 5.5 on can a call that was held go ahead, and only from 5.7 on is this pair of flags accepted.
  constexpr unsigned kNewEnough = SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  return static_cast<int>(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER,
                                  SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW | kNewEnough,
                                  &filter));
}

void answer_file_change(int descriptor, const std::function<bool(const Intent&)>& permits) {
  seccomp_notif call{};
  if (ioctl(descriptor, SECCOMP_IOCTL_NOTIF_RECV, &call) != 0) return;  // the caller has been killed
  seccomp_notif_resp answer{.id = call.id};
  if (goes_ahead(call, permits)) {
    answer.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
  } else {
    answer.error = -EROFS;
  }
  ioctl(descriptor, SECCOMP_IOCTL_NOTIF_SEND, &answer);
}

}  // namespace lockstep
