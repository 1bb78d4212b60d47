#include <iostream>
#include <lockstep/main.hpp>

#include "harness/cli/console.hpp"
#include "harness/cli/ctest_gpus.hpp"
#include "harness/cli/verbs.hpp"
#include "harness/run/check.hpp"
#include "harness/run/kernel_choice.hpp"
#include "harness/run/rank_server.hpp"
#include "harness/run/ranks.hpp"

namespace lockstep {

int main(int argc, char** argv) {
  try {
    take_gpus_from_ctest();
    Determinism::prepare_process();
    const std::optional<World> world = World::from_environment();
    if (world && argc > 1 && std::string_view(argv[1]) == kRankArgument) {
      serve_as_rank(*world, std::chrono::seconds(kLongestTimeout), /*logged=*/true);
    }
    const std::optional<Command> command = parse_command(argc, argv);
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
