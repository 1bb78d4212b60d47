#include "harness/torch/cli/verbs.hpp"

#include <fmt/format.h>

#include "bench/throughput.hpp"
#include "harness/core/report/json.hpp"
#include "harness/core/report/terminal.hpp"
#include "harness/core/system/wording.hpp"
#include "harness/torch/cli/cases.hpp"
#include "harness/torch/cli/ctest_gpus.hpp"
#include "harness/torch/run/environment.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/rank_server.hpp"
#include "harness/torch/run/ranks.hpp"
#include "harness/torch/run/recording.hpp"
#include "harness/torch/run/selection.hpp"
#include "harness/torch/upgrade/timing.hpp"

namespace lockstep {
namespace {

void refuse_to_overwrite_leader(const Command& command) {
  if (command.options.follow.empty()) return;
  const auto place = [](const std::string& folder) {
    return (std::filesystem::weakly_canonical(std::filesystem::absolute(folder) / ".").lexically_normal() / "")
        .string();
  };
  if (place(command.options.follow).starts_with(place(command.out)) ||
      place(command.out).starts_with(place(command.options.follow)))
    throw UsageError(fmt::format("--out {} would change {}, which it follows; name another folder", command.out,
                                 command.options.follow));
}

int record(const Command& command, Console& console) {
  const std::vector<Case> cases = cases_of(command);
  if (cases.size() > 1) {
    throw UsageError(fmt::format("'{}' selects {} cases; record takes one, such as {}", command.patterns.front(),
                                 cases.size(), cases.front().name));
  }
  const Case& chosen = cases.front();
  if (const SkipReason reason = chosen.skip_reason()) {
    const Result skipped{.cases = {{.name = chosen.name, .verdict = Verdict::Skipped, .reason = *reason}}};
    console.print(as_text(skipped.cases.front()));
    return exit_status(skipped);
  }
  if (command.time_in_turns) {
    serve_turns(chosen);
    return 0;
  }
  refuse_to_overwrite_leader(command);
  TraceWriter trace(command.out, command.overwrite);
  record_case(chosen, command.run, command.all_runs, trace, [&](const std::string& doing) { console.progress(doing); });
  trace.close();
  console.print(fmt::format("{}: {} in {}\n", chosen.name, so_many(trace.header.steps, "step"), command.out));
  return 0;
}

}  // namespace

int run_verb(const Command& command, Console& console) {
  if (const SkipReason mistake = registry().first_mistake()) throw UsageError(*mistake);
  take_gpus_from_ctest();
  Determinism::prepare_process();
  // These train nothing in this process, so a job's variables in their environment are left over from something else.
  if (command.verb == "list" || command.verb == "replay" || command.verb == "upgrade") World::leave();
  // In a job that was given, the process of rank 0 leads, and the others serve it.
  if (const std::optional<World> world = World::from_environment(); world && world->rank > 0)
    serve_as_rank(*world, std::chrono::seconds(command.options.timeout), /*logged=*/false);
  const Ranks ranks(command.options);

  if (command.verb == "record") return record(command, console);
  if (command.verb != "list") return run_judging_verb(command, console, describe_environment(), judge_of(command));
  const Listing listing = list_everything(command.options);
  console.print(as_text(listing));
  console.write(command.json, as_json(listing));
  return 0;
}

}  // namespace lockstep
