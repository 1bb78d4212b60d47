#include "harness/torch/upgrade/upgrade.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "harness/core/drift/compare.hpp"
#include "harness/core/system/process.hpp"
#include "harness/core/system/shell.hpp"
#include "harness/torch/audit/operator_log.hpp"
#include "harness/torch/run/check.hpp"
#include "harness/torch/run/waivers.hpp"
#include "harness/torch/upgrade/timing.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

class Scratch {
 public:
  Scratch() {
    if (mkdtemp(path_.data()) == nullptr)
      throw std::system_error(errno, std::generic_category(), "could not make " + path_);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  std::string operator/(const char* name) const { return path_ + "/" + name; }

 private:
  std::string path_ = fs::temp_directory_path() / "lockstep-upgrade-XXXXXX";
};

bool is_executable(const std::string& path) { return fs::is_regular_file(path) && access(path.c_str(), X_OK) == 0; }

Installation provided(const char* what, const std::string& flag, const std::string& name) {
  if (!checkout()) {
    throw UsageError(
        fmt::format("{} {} is not an existing {}, and only the launcher ./lockstep can install or build one", flag,
                    name, std::string_view(what) == "program" ? "build of lockstep" : "Python interpreter"));
  }
  const Finished made = run_process({*checkout() / "ci/provide", what, name}, {}, Errors::Shown);
  if (made.status != 0)
    throw UsageError(fmt::format("{} {} could not be set up; use a version from 2.8 on, or the path of an installation",
                                 flag, name));
  return {.name = name, .path = made.output.substr(0, made.output.rfind('\n'))};
}

void require_success(const Finished& run, const Installation& side) {
  if (run.status == 0) return;
  throw std::runtime_error(
      fmt::format("On {} it ended with status {}:\n{}", side.name, run.status, last_words(run.output)));
}

Upgrade::Side side_of(const Trace& trace, const Installation& installation) {
  const Named<std::string>& env = trace.header().env;
  Upgrade::Side side{.version = installation.name};
  for (const char* field : {"libtorch", "torch"}) {
    if (const std::string* version = env.find(field)) side.version = *version;
  }
  return side;
}

std::string upgrade_command(const Installation& from, const Installation& to, const std::vector<std::string>& rest) {
  return own_command({"upgrade", "--from", from.name, "--to", to.name}) + " " + quoted_for_shell(rest);
}

class CaseUpgrade {
 public:
  CaseUpgrade(const Case& chosen, const Installation& from, const Installation& to, const Progress& progress)
      : chosen_(&chosen), from_(&from), to_(&to), progress_(&progress) {}

  void run(CaseResult& result) const {
    const CaseResult logic = compare({"--precision", "float64"}, "logic", result);
    const CaseResult working = compare({}, "end to end", result);
    const bool logic_first = logic.finding && (!working.finding || logic.finding->step <= working.finding->step);
    const CaseResult& worst =
        logic_first || (!working.finding && passes(working.verdict) && logic.verdict != Verdict::Identical) ? logic
                                                                                                            : working;
    result.verdict = worst.verdict;
    result.finding = worst.finding;
    if (worst.verdict == Verdict::Inconclusive)
      result.reason = worst.checks.front().reason + " Try another --seed or a larger --batch.";
    // Float64 says nothing of a mode that only changes the arithmetic.
    if (passes(worst.verdict))
      result.resolution = chosen_->config.arithmetic > chosen_->config.storage ? working.resolution : logic.resolution;
    if (const auto reason = chosen_->config.stops_short(chosen_->options.steps); reason && passes(result.verdict)) {
      withdraw(result, Verdict::Inconclusive, *reason);
    }
    if (result.finding) explain(logic_first, result);
    (*progress_)(chosen_->name + ": timing");
    time_in_turns(command(*from_, "record", 1, {{"--overwrite", "--out", scratch_ / "from"}}),
                  command(*to_, "record", 1, {{"--overwrite", "--out", scratch_ / "to"}}), *result.upgrade);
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

  /// The old side leads, and the new one follows it.
  void record(std::int64_t steps, const Words& both, const Words& old_side, const Words& new_side) const {
    (*progress_)(fmt::format("{}: on {}", chosen_->name, from_->name));
    require_success(
        run_process(command(*from_, "record", steps, {both, old_side, {"--overwrite", "--out", scratch_ / "from"}})),
        *from_);
    (*progress_)(fmt::format("{}: on {}", chosen_->name, to_->name));
    require_success(run_process(command(
                        *to_, "record", steps,
                        {both, new_side, {"--overwrite", "--out", scratch_ / "to", "--follow", scratch_ / "from"}})),
                    *to_);
  }

  CaseResult compare(const Words& precision, const char* name, CaseResult& result) const {
    record(chosen_->options.steps, precision, {}, {});
    const Trace old_run(scratch_ / "from");
    const Trace new_run(scratch_ / "to");
    // Both ran the same mode, so what it declares is no excuse.
    CaseResult found =
        compare_traces(old_run, new_run, {.strict = true, .overrides = overrides_for(chosen_->name, chosen_->options)});
    result.checks.push_back(found.checks.front());
    result.checks.back().check = name;
    result.upgrade = {.from = side_of(old_run, *from_), .to = side_of(new_run, *to_)};
    return found;
  }

  void explain(bool in_float64, CaseResult& result) const {
    Finding& finding = *result.finding;
    const std::int64_t steps = finding.step + 1;
    const std::string old_log = scratch_ / "from.json";
    const std::string new_log = scratch_ / "to.json";
    record(steps, in_float64 ? Words{"--precision", "float64"} : Words{}, {"--operator-log", old_log},
           {"--operator-log", new_log});
    Upgrade& upgrade = *result.upgrade;
    upgrade.first_operator =
        first_operator_apart(old_log, new_log, std::sqrt(eps(in_float64 ? Precision::Float64 : Precision::Float32)));
    finding.evidence.insert(finding.evidence.begin(), fmt::format("The reference is {}, and the candidate {}.",
                                                                  upgrade.from.version, upgrade.to.version));
    if (!upgrade.first_operator.empty())
      finding.evidence.push_back(fmt::format("The first operator whose results part is {}.", upgrade.first_operator));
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
  Scratch scratch_;
};

/// A failure of either side becomes the verdict `error`.
CaseResult timed(const std::function<void(CaseResult&)>& work) {
  const auto began = std::chrono::steady_clock::now();
  CaseResult result;
  try {
    work(result);
  } catch (const std::exception& error) {
    if (result.finding) {
      result.notes.push_back(
          fmt::format("The search for the operator, or the timing after it, failed. {}", error.what()));
    } else {
      result = {.verdict = Verdict::Error, .reason = error.what()};
    }
  }
  result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  return result;
}

}  // namespace

Installation Installation::program(const std::string& flag, const std::string& name) {
  if (is_executable(name) &&
      run_process({fs::absolute(name), "record", "--help"}).output.find("--overwrite") != std::string::npos) {
    return {.name = name, .path = fs::absolute(name)};
  }
  return provided("program", flag, name);
}

Installation Installation::interpreter(const std::string& flag, const std::string& name) {
  for (const std::string& path : {name, name + "/bin/python"}) {
    if (is_executable(path)) return {.name = name, .path = fs::absolute(path)};
  }
  return provided("interpreter", flag, name);
}

CaseResult check_upgrade(const Case& chosen, const Installation& from, const Installation& to,
                         const Progress& progress) {
  const SkipReason reason = chosen.skip_reason();
  CaseResult result = reason ? CaseResult{.verdict = Verdict::Skipped, .reason = *reason}
                             : timed([&](CaseResult& own) { CaseUpgrade(chosen, from, to, progress).run(own); });
  result.name = chosen.name;
  result.settings = chosen.settings();
  std::vector<std::string> words = chosen.flags(chosen.options.steps);
  words.insert(words.begin(), chosen.name);
  result.replay = upgrade_command(from, to, words);
  return result;
}

CaseResult check_upgrade(const std::vector<std::string>& script, const Installation& from, const Installation& to,
                         const Progress& progress) {
  CaseResult result = timed([&](CaseResult& own) {
    const Scratch scratch;
    const auto record = [&](const Installation& side, const std::string& folder, const std::string& leader) {
      progress(fmt::format("{}: under {}", script.front(), side.name));
      Named<std::string> variables{{"LOCKSTEP_TRACE", folder}, {"LOCKSTEP_FOLLOW", leader}};
      if (checkout()) {
        const char* path = std::getenv("PYTHONPATH");
        variables.set("PYTHONPATH", fmt::format("{}/python{}{}", checkout()->string(), path != nullptr ? ":" : "",
                                                path != nullptr ? path : ""));
      }
      std::vector<std::string> words{side.path};
      words.insert(words.end(), script.begin(), script.end());
      require_success(run_process(words, variables), side);
      if (!fs::exists(folder))
        throw std::runtime_error(script.front() + " wrote no trace; wrap its loop in lockstep.record");
      return Trace(folder);
    };
    const Trace old_run = record(from, scratch / "from", "");
    const Trace new_run = record(to, scratch / "to", scratch / "from");
    own = compare_traces(old_run, new_run, {.progress = progress});
    own.upgrade = {.from = side_of(old_run, from), .to = side_of(new_run, to)};
    own.notes.push_back(fmt::format("The reference is torch {}, and the candidate {}.", own.upgrade->from.version,
                                    own.upgrade->to.version));
  });
  result.name = script.front();
  std::vector<std::string> words{"--script", script.front()};
  if (script.size() > 1) words.emplace_back("--");
  words.insert(words.end(), script.begin() + 1, script.end());
  result.replay = upgrade_command(from, to, words);
  return result;
}

}  // namespace lockstep
