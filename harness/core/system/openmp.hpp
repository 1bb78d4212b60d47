#pragma once

#include <sys/types.h>

namespace lockstep {

/// LLVM's OpenMP, which conda's PyTorch uses, keeps a file in /dev/shm for each process, and only an orderly exit
/// removes it. A process that is killed as it starts can leave that file empty, and the next one with the same id then
/// dies of a bus error. Call this for a process that has ended, or for this one before its first use of LibTorch.
void remove_openmp_file(pid_t process);

}  // namespace lockstep
