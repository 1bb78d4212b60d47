#include "harness/core/cli/bisecting.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "harness/core/bisect/trials.hpp"
#include "harness/core/cli/judging.hpp"
#include "harness/core/diff/runner.hpp"
#include "harness/core/engine/waivers.hpp"
#include "harness/core/report/json.hpp"
#include "harness/core/report/junit.hpp"
#include "harness/core/report/terminal.hpp"
#include "harness/core/system/machine.hpp"
#include "harness/core/system/shell.hpp"

namespace lockstep {
namespace {

constexpr int kExitFound = 1;
constexpr int kExitInconclusive = 3;

class Bisection {
 public:
  Bisection(const Command& command, Console& console)
      : command_(&command),
        console_(&console),
        good_(repository_.resolve("--good", command.good)),
        bad_(repository_.resolve("--bad", command.bad)),
        options_{.compare = {.strict = command.options.strict,
                             .tolerances = tolerances_for(command.to, command.options),
                             .progress = [&console](const std::string& doing) { console.progress(doing); }},
                 .starting = [&console](const std::string& run) { console.progress(run); },
                 .steps = command.options.steps,
                 .until = command.last_step(),
                 .timeout = command.timeout,
                 .seed = command.seed,
                 .looks_ahead = !command.steps_given,
                 .max_resolution = command.options.max_resolution,
                 .allowed = command.options.allowed},
        speed_trials_(options_) {
    if (good_ == bad_)
      throw UsageError(
          fmt::format("--good {} and --bad {} are the same commit; give an earlier --good", command.good, command.bad));
    if (!repository_.is_ancestor(good_, bad_))
      throw UsageError(fmt::format("--good {} must be an ancestor of --bad {}", command.good, command.bad));
  }

  int run() {
    good_side_ = side_of(good_, "good");
    require_a_yardstick();
    const Culprit culprit =
        search(repository_, good_, bad_,
               [this](const std::string& good, const std::string& commit) { return try_commit(good, commit); });
    result_.commit = culprit.commit.value_or("");
    console_->print(conclusion(culprit));
    console_->write(command_->json, as_json(result_));
    console_->write(command_->junit, as_junit(result_));
    write_page(*command_, *console_, result_);
    if (culprit.commit) return kExitFound;
    return culprit.untried.empty() ? 0 : kExitInconclusive;
  }

 private:
  /// Checks a commit out in place of the last one, and builds it. Throws std::runtime_error.
  Side side_of(const std::string& commit, const std::string& place) {
    const std::string label = fmt::format("the commit {:.10}", commit);
    const std::string folder = trees_ / place;
    console_->progress("checking out " + label);
    std::filesystem::remove_all(folder);
    repository_.check_out(commit, folder);
    if (!command_->build.empty()) {
      console_->progress("building " + label);
      require_success(in_shell(entering(folder) + command_->build)({.log = trees_ / "build-log"}),
                      "the build of " + label);
    }
    return {.label = label, .launch = in_shell(entering(folder) + command_->to)};
  }

  /// If the good commit failed, or differed from itself, the first commit after it would take the blame.
  void require_a_yardstick() {
    if (command_->speed) {
      Runner runner(
          {.steps = options_.steps, .seed = options_.seed, .timeout = options_.timeout, .starting = options_.starting});
      if (runner.time(good_side_, 2, 1).at("ends").size() < 2)
        throw std::runtime_error(good_side_.label + " takes one step, which cannot be timed");
      return;
    }
    Trial trial = try_training(good_side_, good_side_, options_);
    if (trial.mark == Mark::Good) return;
    trial.result.name = command_->good;
    throw UsageError(fmt::format("--good {} must run, and agree with itself, before others can be held to it.\n{}",
                                 command_->good, as_text(trial.result)));
  }

  Mark try_commit(const std::string& good, const std::string& commit) {
    Trial trial;
    try {
      if (good != held_to_) good_side_ = side_of(good, "good");
      held_to_ = good;
      const Side side = side_of(commit, "tried");
      trial = command_->speed ? speed_trials_(good_side_, side) : try_training(good_side_, side, options_);
    } catch (const UsageError&) {
      throw;
    } catch (const std::runtime_error& error) {
      trial = {.outcome = "error", .result = {.verdict = Verdict::Error, .reason = error.what()}};
    }
    CaseResult& result = result_.cases.emplace_back(std::move(trial.result));
    result.name = commit;
    if (result.speed) result.speed->series = commit;
    for (const auto& [name, value] : result.environment) result_.environment.set(name, value);
    console_->print(fmt::format("{}: {}{}\n", repository_.title(commit), trial.outcome,
                                trial.mark == Mark::PassedOver ? ", so it is passed over" : ""));
    return trial.mark;
  }

  [[nodiscard]] std::string report_on(const std::string& commit) const {
    return as_text(*std::ranges::find(result_.cases, commit, &CaseResult::name));
  }

  [[nodiscard]] std::string conclusion(const Culprit& culprit) const {
    const std::string does = command_->speed ? "is slower than" : "diverges from";
    std::string text = "\n";
    for (const std::string& commit : culprit.untried) text += report_on(commit);
    if (culprit.commit) {
      if (!command_->speed) text += report_on(*culprit.commit);
      text +=
          fmt::format("The first commit that {} {} is {}\n", does, command_->good, repository_.title(*culprit.commit));
    } else if (culprit.untried.empty()) {
      text += fmt::format(
          "Found nothing: {} {} {}. Only committed files count, and the command must use those of the folder that it "
          "starts in, not an installed copy.\n",
          command_->bad, command_->speed ? "is not clearly slower than" : "agrees with", command_->good);
    } else {
      text += fmt::format("No commit that could be judged {} {}.\n", does, command_->good);
    }
    for (const std::string& commit : culprit.untried)
      text += fmt::format("It may have begun in {}, which was passed over.\n", repository_.title(commit));
    return text;
  }

  HeldSignals signals_;
  const Command* command_;
  Console* console_;
  Repository repository_;
  std::string good_;
  std::string bad_;
  std::string held_to_ = good_;  ///< on a side branch, the commit at which that forked
  DiffOptions options_;
  SpeedTrials speed_trials_;
  TemporaryFolder trees_;
  Side good_side_;
  Result result_{.environment = describe_machine()};
};

}  // namespace

int run_bisect(const Command& command, Console& console) { return Bisection(command, console).run(); }

}  // namespace lockstep
