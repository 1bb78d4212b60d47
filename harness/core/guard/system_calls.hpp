// Hears of each system call that is about to change a file, whatever language or library makes it.
#pragma once

#include <filesystem>
#include <functional>

#include "harness/core/guard/journal.hpp"

namespace lockstep {

/// One change. Only a rename has `to`.
struct Intent {
  FileChange change;
  std::filesystem::path path;
  std::filesystem::path to;
};

/// From now on, such calls of this thread and of the processes that it starts wait for an answer. That cannot be
/// undone. Returns the descriptor on which they arrive, or −1 where the kernel or a container forbids it.
int hold_file_changes();

/// Takes one call from that descriptor. It goes ahead if `permits` accepts each change, and otherwise fails.
void answer_file_change(int descriptor, const std::function<bool(const Intent&)>& permits);

}  // namespace lockstep
