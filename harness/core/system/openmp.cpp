#include "harness/core/system/openmp.hpp"

#include <fmt/format.h>
#include <unistd.h>

namespace lockstep {

void remove_openmp_file(pid_t process) {
  unlink(fmt::format("/dev/shm/__KMP_REGISTERED_LIB_{}_{}", process, getuid()).c_str());
}

}  // namespace lockstep
