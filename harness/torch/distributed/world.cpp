#include "harness/torch/distributed/world.hpp"

#include <fmt/format.h>

#include <charconv>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

namespace lockstep {

std::optional<int> number_from(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr) return std::nullopt;
  const char* end = value + std::string_view(value).size();
  int number = 0;
  const auto [stop, problem] = std::from_chars(value, end, number);
  if (problem != std::errc() || stop != end || number < 0) {
    throw std::runtime_error(fmt::format("{}={} is not allowed; use a whole number from 0", variable, value));
  }
  return number;
}

void World::leave() {
  for (const char* variable : {"WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}) unsetenv(variable);
}

std::optional<World> World::from_environment() {
  const char* address = std::getenv("MASTER_ADDR");
  // A batch script has SLURM_NTASKS too, but only what srun starts has a step, and is one task of several.
  const bool slurm = std::getenv("WORLD_SIZE") == nullptr && std::getenv("SLURM_STEP_NUM_TASKS") != nullptr;
  // The shell of `srun --pty bash` is a step too, but only its first task reads what is typed.
  if (slurm && address == nullptr && std::getenv("SLURM_PTY_PORT") != nullptr) return std::nullopt;
  const std::optional<int> size = number_from(slurm ? "SLURM_STEP_NUM_TASKS" : "WORLD_SIZE");
  const std::optional<int> rank = number_from(slurm ? "SLURM_PROCID" : "RANK");
  // A job of one is none, or `ddp` would pass without a second rank. A leader's own single rank is another matter.
  if (!size || (*size == 1 && std::getenv(kChannelVariable) == nullptr)) return std::nullopt;

  const std::optional<int> port = number_from("MASTER_PORT");
  if (!rank || !port || address == nullptr) {
    throw std::runtime_error(
        fmt::format("a job of {} processes needs RANK, MASTER_ADDR and MASTER_PORT in the environment", *size));
  }
  if (*rank >= *size) throw std::runtime_error(fmt::format("RANK={} must be below WORLD_SIZE={}", *rank, *size));
  if (*port < 1 || *port > 65535) throw std::runtime_error(fmt::format("MASTER_PORT={} must be 1 to 65535", *port));
  return World{.rank = *rank,
               .size = *size,
               .local_rank = number_from(slurm ? "SLURM_LOCALID" : "LOCAL_RANK").value_or(*rank),
               .local_size = std::max(1, number_from("LOCAL_WORLD_SIZE").value_or(1)),
               .address = address,
               .port = *port};
}

}  // namespace lockstep
