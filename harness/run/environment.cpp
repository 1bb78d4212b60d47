#include "harness/run/environment.hpp"

#include <ATen/Parallel.h>
#include <fmt/chrono.h>
#include <torch/version.h>

#include <ctime>
#include <fstream>
#include <thread>

#include "harness/gpu/gpu.hpp"

namespace lockstep {
namespace {

std::string processor() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name")) return line.substr(line.find(':') + 2);
  }
  return "unknown processor";
}

}  // namespace

Named<std::string> describe_environment() {
  Named<std::string> facts{{"machine", fmt::format("{}, {} cores", processor(), std::thread::hardware_concurrency())},
                           {"threads", std::to_string(at::get_num_threads())},
                           {"libtorch", TORCH_VERSION},
                           {"time", fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr)))}};
  facts.merge(gpu::describe());
  return facts;
}

}  // namespace lockstep
