#include "harness/core/cli/command.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <cerrno>
#include <limits>
#include <nlohmann/json.hpp>

#include "harness/core/cli/flags.hpp"
#include "harness/core/cli/history_writer.hpp"
#include "harness/core/cli/reports.hpp"

namespace lockstep {
namespace {

void add_waivers(CLI::App& verb, Options& options) {
  verb.add_option_function<std::vector<std::array<std::string, 2>>>(
          "--known-failure",
          [&options](const auto& all) {
            for (const auto& [cases, why] : all)
              options.known_failures.push_back({cases, reason_for("--known-failure", why)});
          },
          "These cases must diverge, and then do not fail the run; may be repeated")
      ->type_name("CASE REASON")
      ->allow_extra_args(false);
  verb.add_option_function<std::vector<std::array<std::string, 4>>>(
          "--tolerance",
          [&options](const auto& all) {
            for (const auto& [cases, keys, text, why] : all) {
              double gap = 0;
              if (!CLI::detail::lexical_cast(text, gap) || !(gap > 0 && gap < 1)) {
                throw UsageError(
                    fmt::format("--tolerance {} is not allowed; use a relative error above 0 and below 1", text));
              }
              options.tolerances.push_back({cases, keys, gap, reason_for("--tolerance", why)});
            }
          },
          "Allow this relative error to the tensors whose keys match; may be repeated")
      ->type_name("CASE KEY GAP REASON")
      ->allow_extra_args(false);
  verb.add_option_function<std::string>(
          "--max-resolution",
          [&options](const std::string& text) {
            double& most = options.max_resolution.emplace();
            if (!CLI::detail::lexical_cast(text, most) || !(most > 0 && std::isfinite(most))) {
              throw UsageError(
                  fmt::format("--max-resolution {} is not allowed; use a relative error above 0, such as 0.1", text));
            }
          },
          "A pass with a coarser working resolution is inconclusive")
      ->type_name("R");
}

void add_run_flags(CLI::App& verb, Options& options) {
  add_number(verb, "--seed", options.seed, 0, std::numeric_limits<std::int64_t>::max(),
             "Seeds weights, data order and noise (0)");
  add_number(verb, "--steps", options.steps, 1, kMostSteps, fmt::format("Steps to judge ({})", kDefaultSteps));
  add_number(verb, "--batch", options.batch, 1, kLargestBatch, "Samples in a step, over all replicas");
  add_number(verb, "--replicas", options.replicas, 1, kMostReplicas,
             "Replicas (one a GPU where there are several; else 4 threads or 2 processes)");
  add_number(verb, "--members", options.members, 1, kMostMembers, "Makes each scenario an ensemble of so many models");
  verb.add_option("--size", options.size, "Narrow models, or the published ones (small)")
      ->check(CLI::IsMember({"small", "full"}));
  verb.add_option("--device", options.device, "Where to train (cpu, unless the mode needs a GPU)")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  verb.add_flag("--if-available", options.if_available, "Skip the cases if that device is missing, instead of failing");
  add_number(verb, "--timeout", options.timeout, 1, kLongestTimeout,
             fmt::format("Seconds that the ranks may take over one step ({})", kDefaultTimeout));
  add_text(verb, "--data", options.data, "DIR", "CIFAR-10 binary, SVHN or IDX files, in place of synthetic images");
}

void add_require(CLI::App& verb, Command& command) {
  verb.add_option("--require", command.required, "A skip of a matching case is an error; may be repeated")
      ->type_name("GLOB")
      ->allow_extra_args(false);
}

void add_strict(CLI::App& verb, Options& options) {
  verb.add_flag("--strict", options.strict, "Count a declared difference as a divergence");
}

void add_fault(CLI::App& verb, Options& options) {
  add_text(verb, "--fault", options.fault, "NAME", "Plant this fault in the cases that it fits");
}

void add_labels(CLI::App& verb, Command& command) {
  add_text(verb, "--commit", command.commit, "TEXT", "The commit in the history (git's HEAD)");
  add_text(verb, "--machine", command.machine, "TEXT", "The machine in the history (its processor, threads and GPU)");
}

/// What the verbs that judge cases share.
CLI::App* add_judging(CLI::App& app, const std::string& name, const std::string& summary, Command& command) {
  CLI::App* verb = app.add_subcommand(name, summary);
  verb->add_option("CASE", command.patterns, "scenario/mode, a scenario or a glob (all that fit)");
  add_run_flags(*verb, command.options);
  add_waivers(*verb, command.options);
  add_require(*verb, command);
  return verb;
}

void add_check(CLI::App& app, Command& command) {
  Options& options = command.options;
  CLI::App* verb = add_judging(app, "check", "Hold each case to its reference", command);
  add_fault(*verb, options);
  add_strict(*verb, options);
  CLI::Option* learning =
      verb->add_flag("--learning", options.learning, "Also let both sides run free on paired seeds");
  add_number(*verb, "--seeds", options.seeds, 1, kMostSeeds, fmt::format("Seeds for --learning ({})", kDefaultSeeds));
  add_number(*verb, "--learning-steps", options.learning_steps, 1, kMostSteps,
             fmt::format("Steps of each free run (--steps if given, or else {})", kDefaultLearningSteps));
  for (const char* flag : {"--seeds", "--learning-steps"}) verb->get_option(flag)->needs(learning);
}

void add_selftest(CLI::App& app, Command& command) {
  CLI::App* verb = app.add_subcommand("selftest", "Prove that each fault is caught and each harmless change passes");
  verb->add_option("FAULT", command.patterns, "A fault, a harmless change or a glob (all)");
  add_run_flags(*verb, command.options);
  add_require(*verb, command);
}

void add_bench(CLI::App& app, Command& command) {
  CLI::App* verb = add_judging(app, "bench", "Time the cases that pass", command);
  add_fault(*verb, command.options);
  add_strict(*verb, command.options);
  add_numbers(*verb, "--scale-members", command.scaling.members, kMostMembers,
              "Also check and time ensembles at these sizes");
  add_numbers(*verb, "--scale-replicas", command.scaling.replicas, kMostReplicas, "Likewise, with so many replicas");
  add_text(*verb, "--history", command.history, "FILE", "Append to this history (results/history.csv)");
  verb->add_flag("--no-history", command.no_history, "Append to none")->excludes("--history");
  add_labels(*verb, command);
  add_text(*verb, "--export", command.exported, "FILE",
           "Write a median a case for github-action-benchmark and Bencher");
}

void add_history(CLI::App& app, Command& command) {
  CLI::App* verb = app.add_subcommand("history", "Find the changes of speed in the benchmark history");
  verb->add_option("FILE", command.history, "The history (results/history.csv)");
  verb->add_option_function<std::array<std::string, 2>>(
          "--accept", [&command](const auto& given) { command.accept = {given[0], reason_for("--accept", given[1])}; },
          "Accept the recent slowdowns of the series that match, and write the reason into the history")
      ->type_name("NAME REASON");
  add_text(*verb, "--machine", command.machine, "GLOB", "Look only at these machines");
}

void add_report(CLI::App& app, Command& command) {
  CLI::App* verb = app.add_subcommand("report", "Make one HTML page of stored results and the history");
  verb->add_option("RESULT", command.patterns, "Files that --json wrote (results/*.json)");
  add_text(*verb, "--history", command.history, "FILE", "The history (results/history.csv, if no RESULT is named)");
  add_text(*verb, "--html", command.html, "FILE", "Where the page goes (report.html)");
  add_text(*verb, "--markdown", command.markdown, "FILE", "Also write a summary for a CI job");
}

void add_outputs(CLI::App& verb, Command& command) {
  const std::string name = verb.get_name();
  if (name == "record" || name == "report") return;
  add_text(verb, "--json", command.json, "FILE", "Write the result as JSON; - prints only that");
  if (name == "list") return;
  add_text(verb, "--html", command.html, "FILE", "Write the result as one page that works offline");
  if (name != "history") add_text(verb, "--junit", command.junit, "FILE", "Write the result as JUnit XML");
}

void add_record(CLI::App& app, Command& command) {
  Options& options = command.options;
  CLI::App* verb = app.add_subcommand("record", "Write one case's steps as a trace");
  verb->add_option("CASE", command.patterns, "scenario/mode or scenario/reference")->required()->expected(1);
  add_text(*verb, "--out", command.out, "DIR", "A new or empty folder");
  verb->get_option("--out")->required();
  verb->add_flag("--overwrite", command.overwrite, "Replace a trace that is there");
  verb->add_option_function<std::string>(
          "--precision", [&options](const std::string& name) { options.all_float64 = name == "float64"; },
          "The format of the weights (the scenario's own)")
      ->check(CLI::IsMember({"working", "float64"}));
  add_run_flags(*verb, options);
  add_fault(*verb, options);
  add_text(*verb, "--follow", options.follow, "DIR",
           "Take each step from this trace's state, and update with its gradients");
  verb->add_flag("--all-runs", command.all_runs,
                 "Add all that `check` runs of the mode: float64, two repeats and the audit")
      ->excludes("--follow");
  verb->add_flag("--strict", options.strict, "A reference that follows ignores what the mode declares")
      ->needs("--follow");
  // How `upgrade` drives the two builds. The empty group keeps them out of the help.
  verb->add_option_function<std::string>(
          "--run", [&command](const std::string& text) { command.run = nlohmann::json::parse(text); })
      ->group("");
  verb->add_option("--operator-log", options.operator_log)->group("");
  verb->add_flag("--time-in-turns", command.time_in_turns)->group("");
}

void add_compare(CLI::App& app, Command& command) {
  CLI::App* verb = app.add_subcommand("compare", "Hold one trace to another");
  verb->add_option("REFERENCE", command.from, "The folder of the plain run's trace")->required();
  verb->add_option("CANDIDATE", command.to, "The folder of the fast run's trace, which names the case")->required();
  add_strict(*verb, command.options);
  add_waivers(*verb, command.options);
}

CLI::Option* add_allow(CLI::App& verb, Options& options) {
  const auto read = [&options](const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      const std::optional<Omission> kind = find_omission(name);
      if (!kind)
        throw UsageError(fmt::format("--allow {} is no kind; use one of {}", name, fmt::join(kOmissions, ", ")));
      options.allowed.insert(*kind);
    }
  };
  return verb
      .add_option_function<std::vector<std::string>>("--allow", read,
                                                     "Pass although this kind of thing was not judged; may be repeated")
      ->type_name("KIND")
      ->allow_extra_args(false);
}

constexpr std::int64_t kLargestSeed = std::numeric_limits<std::int32_t>::max();  // that a script is given

CLI::Option* add_until(CLI::App& verb, Command& command) {
  add_number(verb, "--until", command.until, 1, kMostSteps,
             fmt::format("Go on to so many steps, and judge some of them in full ({} without --steps)", kDefaultUntil));
  return verb.get_option("--until");
}

void add_script_flags(CLI::App& verb, Command& command) {
  add_allow(verb, command.options);
  add_number(verb, "--steps", command.options.steps, 1, kMostSteps,
             fmt::format("Steps to judge from the start ({})", kDefaultSteps));
  add_until(verb, command);
  add_number(verb, "--timeout", command.options.timeout, 1, kLongestTimeout,
             "End a side that takes no step for so many seconds");
  add_number(verb, "--seed", command.seed, 0, kLargestSeed, "Seed torch, NumPy and Python before each command starts");
}

void add_diff(CLI::App& app, Command& command) {
  CLI::App* verb = app.add_subcommand("diff", "Hold one training of your own to another, and time both");
  add_text(*verb, "REFERENCE", command.from, "COMMAND", "The plain training, as one shell command");
  add_text(*verb, "CANDIDATE", command.to, "COMMAND",
           "The fast one. A command alone is held to itself without PyTorch's speed-ups");
  verb->get_option("REFERENCE")->required();
  add_script_flags(*verb, command);
  verb->add_flag("--no-speed", command.no_speed, "Do not time them");
  verb->add_flag("--no-logic", command.no_logic, "Leave out the runs in float64, if those do not fit in memory");
  add_text(*verb, "--name", command.name, "TEXT", "The case's name in results and the history (the candidate)");
  add_strict(*verb, command.options);
  add_waivers(*verb, command.options);
  add_text(*verb, "--history", command.history, "FILE", "Append the speed to this history");
  verb->get_option("--history")->excludes("--no-speed");
  add_labels(*verb, command);
  // How lockstep.diff and diff_call drive it.
  verb->add_option("--channel", command.channel)->group("");
  verb->add_option("--calls", command.calls)->group("");
  verb->add_option("--function", command.functions)->allow_extra_args(false)->group("");
}

void add_bisect(CLI::App& app, Command& command) {
  CLI::App* verb = app.add_subcommand("bisect", "Find the first commit whose training diverges, or is slower");
  add_text(*verb, "TRAINING", command.to, "COMMAND", "One shell command, which runs at the top of each commit's tree");
  add_text(*verb, "--good", command.good, "COMMIT", "The commit that the others are held to");
  for (const char* name : {"TRAINING", "--good"}) verb->get_option(name)->required();
  add_text(*verb, "--bad", command.bad, "COMMIT", "A later one (HEAD)");
  verb->add_flag("--speed", command.speed, "Look for a slowdown, and not for a divergence");
  add_text(*verb, "--build", command.build, "COMMAND", "Run this once in each commit's tree, before the training");
  add_script_flags(*verb, command);
  add_strict(*verb, command.options);
  add_waivers(*verb, command.options);
  verb->remove_option(verb->get_option("--known-failure"));
}

void add_upgrade(CLI::App& app, Command& command) {
  CLI::App* verb = add_judging(app, "upgrade", "Hold each case on a new PyTorch to itself on an old one", command);
  add_text(*verb, "--from", command.from, "VERSION|PATH", "The old one: a version from 2.8 on, or an installation");
  add_text(*verb, "--to", command.to, "VERSION|PATH", "The new one");
  for (const char* flag : {"--from", "--to"}) verb->get_option(flag)->required();
  verb->add_option("--script", command.script, "Run this Python script instead; its arguments follow --")
      ->check(CLI::ExistingFile);
  add_allow(*verb, command.options)->needs("--script");
  add_until(*verb, command)->needs("--script")->description("Go on to so many steps, and judge some of them in full");
}

/// Fills in what follows from the verb and the flags that were given.
void complete(const CLI::App& verb, Command& command) {
  Options& options = command.options;
  command.verb = verb.get_name();
  command.steps_given = command.reruns() && verb.count("--steps") > 0;
  if (command.reruns() && verb.count("--timeout") > 0) command.timeout = options.timeout;
  if (!command.script.empty() && verb.count("--seed") > 0) {
    command.seed = options.seed;
    if (*command.seed > kLargestSeed) throw UsageError(fmt::format("a script's --seed is at most {}", kLargestSeed));
  }
  if (command.until && *command.until < options.steps) {
    if (command.steps_given)
      throw UsageError(fmt::format("--until {} comes before the end of --steps {}", *command.until, options.steps));
    options.steps = *command.until;
  }
  if (command.verb == "check" && verb.count("--steps") > 0 && verb.count("--learning-steps") == 0)
    options.learning_steps = options.steps;
  if (!options.follow.empty() && verb.count("--steps") == 0) options.steps = kMostSteps;  // as many as the leader has
  // The other side of a single trace would not skip that step.
  options.plant_overflow =
      (command.verb != "record" && command.verb != "upgrade") || command.all_runs || !options.fault.empty();
  options.aftermath = !command.json.empty() || !command.html.empty();
  if (command.history.empty() && ((command.verb == "bench" && !command.no_history) || command.verb == "history"))
    command.history = usual_history();
  if (command.verb == "report") choose_report_defaults(command);
}

}  // namespace

std::optional<Command> parse_command(std::vector<std::string> arguments, Verbs offered) {
  Command command;
  CLI::App app("Does my faster training still compute the same thing, and how much faster is it?",
               program_invocation_short_name);
  app.require_subcommand(0, 1);
  app.footer("Exit status: 0 passed, 1 diverged or slower, 2 error, 3 inconclusive, 77 all skipped.");

  app.add_subcommand("list", "Show the cases and faults");
  add_check(app, command);
  add_selftest(app, command);
  add_bench(app, command);
  add_history(app, command);
  add_report(app, command);
  add_record(app, command);
  add_compare(app, command);
  add_diff(app, command);
  add_bisect(app, command);
  add_upgrade(app, command);
  app.add_subcommand("replay", "Judge one operator call that the audit saved")
      ->add_option("FILE", command.patterns, "The file that a kernel-error names")
      ->required()
      ->expected(1);
  for (const char* name : {"list", "check", "selftest", "bench", "record", "replay"}) {
    if (offered == Verbs::Core) app.remove_subcommand(app.get_subcommand(name));
  }
  for (CLI::App* verb : app.get_subcommands({})) add_outputs(*verb, command);

  const auto verbs = [&] {
    std::string names;
    for (const CLI::App* verb : app.get_subcommands({})) names += (names.empty() ? "" : ", ") + verb->get_name();
    return names;
  };
  try {
    std::ranges::reverse(arguments);  // as CLI11 wants them
    app.parse(arguments);
  } catch (const CLI::Success& help) {
    app.exit(help);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    const auto given = app.get_subcommands();
    throw UsageError(given.empty()
                         ? fmt::format("{}; begin with one of {}", error.what(), verbs())
                         : fmt::format("{}; see {} {} --help", error.what(), app.get_name(), given[0]->get_name()));
  }
  if (app.get_subcommands().empty()) throw UsageError("no verb; begin with one of " + verbs());
  complete(*app.get_subcommands().front(), command);
  if (offered == Verbs::Core && command.needs_libtorch())
    throw UsageError("this program has no scenarios; give --script, or use the one that is built with LibTorch");
  return command;
}

}  // namespace lockstep
