#include "harness/torch/upgrade/upgrade.hpp"

#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "harness/core/engine/context.hpp"
#include "harness/core/engine/waivers.hpp"
#include "harness/core/sources/compare.hpp"
#include "harness/core/system/files.hpp"
#include "harness/core/system/process.hpp"
#include "harness/torch/audit/operator_log.hpp"
#include "harness/torch/run/recording.hpp"
#include "harness/torch/upgrade/timing.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

class CaseUpgrade {
 public:
  CaseUpgrade(const Case& chosen, const Installation& from, const Installation& to, const Progress& progress)
      : chosen_(&chosen), from_(&from), to_(&to), progress_(&progress) {}

  void run(CaseResult& result) const {
    result = compare();
    if (result.verdict == Verdict::Inconclusive && chosen_->options.steps >= chosen_->config.least_steps)
      result.reason = result.reason.substr(0, result.reason.find('\n')) + " Try another --seed or a larger --batch.";
    if (result.finding) explain(result);

    (*progress_)(chosen_->name + ": timing");
    time_in_turns(command(*from_, "record", 1, {{"--overwrite", "--out", scratch_ / "timed-from", "--time-in-turns"}}),
                  command(*to_, "record", 1, {{"--overwrite", "--out", scratch_ / "timed-to", "--time-in-turns"}}),
                  *result.upgrade);
  }

 private:
  using Words = std::vector<std::string>;

  [[nodiscard]] Words command(const Installation& side, const char* verb, std::int64_t steps,
                              const std::vector<Words>& more) const {
    Words words{side.path, verb, chosen_->name, "--timeout", std::to_string(chosen_->options.timeout)};
    std::ranges::copy(chosen_->flags(steps), std::back_inserter(words));
    for (const Words& each : more) std::ranges::copy(each, std::back_inserter(words));
    return words;
  }

  void record(const Installation& side, std::int64_t steps, const Run& run, const Words& more) const {
    (*progress_)(fmt::format("{}: on {} {}", chosen_->name, side.name, run.folder()));
    const Words which{"--run", nlohmann::json(run).dump()};
    require_success(run_process(command(side, "record", steps, {which, more})), "On " + side.name + " it");
  }

  [[nodiscard]] CaseResult compare() const {
    const std::int64_t steps = chosen_->options.steps;
    StoredSource leader(scratch_ / "leader",
                        {.offers = [](const Run& run) { return run.repeat == 0 && !run.cuts; },
                         .write = [&](const Run& run, const fs::path& folder,
                                      const Trace*) { record(*to_, steps, run, {"--out", folder}); }});
    const bool probes = !leader.trace().header().declares.contains(declared::kOwnNoise);
    StoredSource follower(
        scratch_ / "follower",
        {.offers =
             [&](const Run& run) {
               return can_follow_itself(chosen_->config, run) && (probes || run.variation.probe == 0);
             },
         .write =
             [&](const Run& run, const fs::path& folder, const Trace*) {
               record(*from_, steps, run,
                      {"--out", folder, "--follow", leader.trace_of({.float64 = run.float64})->folder()});
             }});
    // Both ran the same mode, so what it declares makes no difference between them.
    CaseResult result = compare_traces(follower, leader,
                                       {.strict = true,
                                        .tolerances = tolerances_for(chosen_->name, chosen_->options),
                                        .setup = chosen_->config.setup()});
    result.upgrade = {.from = from_->side(follower.trace()), .to = to_->side(leader.trace())};
    return result;
  }

  void explain(CaseResult& result) const {
    Finding& finding = *result.finding;
    const std::optional<Finding>& of_logic = result.checks.front().finding;
    const bool in_float64 = of_logic && of_logic->step == finding.step;
    const std::int64_t steps = finding.step + 1;
    const std::string leaders_log = scratch_ / "leader.json";
    const std::string followers_log = scratch_ / "follower.json";
    record(*to_, steps, {.float64 = in_float64}, {"--out", scratch_ / "logged", "--operator-log", leaders_log});
    record(*from_, steps, {.float64 = in_float64},
           {"--out", scratch_ / "logged-too", "--follow", scratch_ / "logged", "--operator-log", followers_log});
    Upgrade& upgrade = *result.upgrade;
    upgrade.first_operator = first_operator_apart(followers_log, leaders_log,
                                                  std::sqrt(eps(in_float64 ? Precision::Float64 : Precision::Float32)));
    finding.evidence.insert(finding.evidence.begin(), fmt::format("The reference is {}, and the candidate {}.",
                                                                  upgrade.from.version, upgrade.to.version));
    if (!upgrade.first_operator.empty())
      finding.evidence.push_back(fmt::format("The first operator whose results differ is {}.", upgrade.first_operator));
    finding.advice =
        "Neither release's kernels are outside their bounds, so both results may be valid. Read the release notes for "
        "that "
        "operator, and see whether your own model meets this edge.";

    // The audit can tell which of the two is wrong.
    for (const auto& [side, version] : {std::pair{from_, upgrade.from.version}, {to_, upgrade.to.version}}) {
      const std::string file = scratch_ / "check.json";
      fs::remove(file);
      if (run_process(command(*side, "check", steps, {{"--json", file}})).status != 1) continue;
      const nlohmann::json cause = nlohmann::json::parse(std::ifstream(file))["cases"][0]["cause"];
      if (cause["id"] != id_of(Cause::KernelError)) continue;
      finding.evidence.push_back(
          fmt::format("On {}, this kernel is wrong: {}", version, cause["evidence"][0].get<std::string>()));
      finding.advice = side == to_ ? advice_for(Cause::KernelError)
                                   : "The upgrade mends it. Whatever was trained with that kernel before is suspect.";
      // Only a call that the new release gets wrong is worth reporting.
      const std::string saved = cause.value("saved_call", "");
      if (side == to_) {
        finding.saved = saved;
      } else {
        std::remove(saved.c_str());
      }
    }
  }

  const Case* chosen_;
  const Installation* from_;
  const Installation* to_;
  const Progress* progress_;
  TemporaryFolder scratch_;
};

/// An older build lacks the scenarios that were added since.
bool lacks_scenario(const Installation& side, const std::string& scenario) {
  const Finished listed = run_process({side.path, "list"});
  return listed.status == 0 && listed.output.find(" " + scenario + "/") == std::string::npos;
}

}  // namespace

CaseResult check_upgrade(const Case& chosen, const Installation& from, const Installation& to,
                         const Progress& progress) {
  const SkipReason reason = chosen.skip_reason();
  CaseResult result =
      reason ? CaseResult{.verdict = Verdict::Skipped, .reason = *reason}
             : result_of_upgrade([&](CaseResult& own) { CaseUpgrade(chosen, from, to, progress).run(own); });
  if (result.verdict == Verdict::Error && lacks_scenario(from, chosen.scenario()))
    withdraw(result, Verdict::Skipped, fmt::format("the build {} has no such scenario", from.name));
  result.name = chosen.name;
  result.settings = chosen.settings();
  std::vector<std::string> words = chosen.flags(chosen.options.steps);
  words.insert(words.begin(), chosen.name);
  result.replay = upgrade_command(from, to, words);
  return result;
}

}  // namespace lockstep
