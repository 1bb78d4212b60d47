#include "harness/core/upgrade/script.hpp"

#include <fmt/format.h>

#include "harness/core/sources/python_runner.hpp"
#include "harness/core/system/files.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {
namespace {

CaseResult compare_runs(const std::vector<std::string>& script, const Installation& from, const Installation& to,
                        bool new_side_leads, const CompareOptions& options) {
  const auto under = [&](const Installation& side) {
    PythonTraining training{.command = script, .label = fmt::format("{} under {}", script.front(), side.name)};
    training.command.insert(training.command.begin(), side.path);
    return training;
  };
  const TemporaryFolder scratch;
  StoredSource leader(scratch / "leader", python_runner(under(new_side_leads ? to : from), nullptr, options.progress));
  StoredSource follower(scratch / "follower",
                        python_runner(under(new_side_leads ? from : to), &leader, options.progress));
  StoredSource& old_side = new_side_leads ? follower : leader;
  StoredSource& new_side = new_side_leads ? leader : follower;
  CaseResult result = compare_traces(old_side, new_side, options);
  // The follower stops where its leader did, so only a run of its own shows whether it would have gone on.
  if (const Header& led = leader.trace().header(); passes(result.verdict) && led.steps < led.asked) {
    StoredSource alone(scratch / "alone", python_runner(under(new_side_leads ? from : to), nullptr, options.progress));
    if (const std::int64_t steps = alone.trace().header().steps; steps != led.steps)
      withdraw(
          result, Verdict::Inconclusive,
          fmt::format("The script takes {} under one side and {} under the other.", so_many(led.steps, "step"), steps));
  }
  if (passes(result.verdict) && follower.trace().header().steps < leader.trace().header().steps) {
    withdraw(result, Verdict::Inconclusive, "The script ends earlier under one side than under the other.");
  }
  result.upgrade = {.from = from.side(old_side.trace()), .to = to.side(new_side.trace())};
  result.notes.push_back(fmt::format("The reference is torch {}, and the candidate {}.", result.upgrade->from.version,
                                     result.upgrade->to.version));
  return result;
}

}  // namespace

CaseResult check_upgrade(const std::vector<std::string>& script, const Installation& from, const Installation& to,
                         const CompareOptions& options) {
  CaseResult result = result_of_upgrade([&](CaseResult& own) {
    try {
      own = compare_runs(script, from, to, /*new_side_leads=*/true, options);
    } catch (const std::runtime_error& error) {
      // The old environment has the first release's recorder, which can lead but cannot follow a newer one.
      if (std::string_view(error.what()).find("is no lockstep-trace of version 1") == std::string_view::npos) throw;
      own = compare_runs(script, from, to, /*new_side_leads=*/false, options);
    }
  });
  result.name = script.front();
  std::vector<std::string> words{"--script", script.front()};
  if (script.size() > 1) words.emplace_back("--");
  words.insert(words.end(), script.begin() + 1, script.end());
  result.replay = upgrade_command(from, to, words);
  return result;
}

}  // namespace lockstep
