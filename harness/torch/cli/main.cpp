#include <unistd.h>

#include <lockstep/check.hpp>
#include <lockstep/main.hpp>

#include "harness/core/cli/program.hpp"
#include "harness/core/system/openmp.hpp"
#include "harness/torch/cli/verbs.hpp"
#include "harness/torch/distributed/rank_process.hpp"
#include "harness/torch/run/environment.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/rank_server.hpp"
#include "harness/torch/train/errors.hpp"

namespace lockstep {

void serve_if_rank() {
  remove_openmp_file(getpid());  // here, since every program calls this first
  if (std::getenv(kRankVariable) == nullptr) return;
  Determinism::prepare_process();
  serve_as_rank(World::from_environment().value(), std::chrono::seconds(kLongestTimeout), /*logged=*/true);
}

int main(int argc, char** argv) {
  serve_if_rank();
  return run_program(
      {.run_other_verb = run_verb, .describe_environment = describe_environment, .message_of = message_of},
      {argv + 1, argv + argc});
}

}  // namespace lockstep
