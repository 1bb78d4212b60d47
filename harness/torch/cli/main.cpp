#include <iostream>
#include <lockstep/check.hpp>
#include <lockstep/main.hpp>

#include "harness/torch/cli/console.hpp"
#include "harness/torch/cli/ctest_gpus.hpp"
#include "harness/torch/cli/verbs.hpp"
#include "harness/torch/run/check.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/rank_server.hpp"
#include "harness/torch/run/ranks.hpp"

namespace lockstep {

void serve_if_rank() {
  if (std::getenv(kRankVariable) == nullptr) return;
  Determinism::prepare_process();
  serve_as_rank(World::from_environment().value(), std::chrono::seconds(kLongestTimeout), /*logged=*/true);
}

int main(int argc, char** argv) {
  try {
    serve_if_rank();
    take_gpus_from_ctest();
    Determinism::prepare_process();
    const std::optional<World> world = World::from_environment();
    const std::optional<Command> command = parse_command({argv + 1, argv + argc});
    if (!command) return 0;
    // In a job that was given, the process of rank 0 leads, and the others serve it.
    if (world && world->rank > 0)
      serve_as_rank(*world, std::chrono::seconds(command->options.timeout), /*logged=*/false);
    return run_verb(*command);
  } catch (const std::exception& error) {
    std::cerr << "error: " << inert(message_of(error)) << "\n";
    return kExitError;
  }
}

}  // namespace lockstep
