#include "harness/core/diff/runner.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "harness/core/diff/recorder.hpp"
#include "harness/core/diff/vigil.hpp"
#include "harness/core/system/wording.hpp"
#include "harness/core/trace/layout.hpp"
#include "harness/core/trace/pulses.hpp"

namespace lockstep {
namespace {

std::runtime_error never_trained(const Side& training, const Finished& run) {
  return std::runtime_error(fmt::format(
      "{} ended without a step of a torch.optim.Optimizer. It must run Python on this machine, without -I, -E or -S, "
      "or C++ that calls lockstep::Recorder::step, and keep the environment that it is given.{}{}",
      training.label, run.output.empty() ? "" : " The end of its output:\n", last_words(run.output)));
}

bool has_steps(const std::filesystem::path& folder) {
  return std::filesystem::exists(folder / layout::kHeader) && Trace(folder).header().steps > 0;
}

bool is_complete(const std::filesystem::path& folder) {
  if (!has_steps(folder)) return false;
  const Header header = Trace(folder).header();
  return header.steps == header.asked;
}

/// With less room than this, a run may not even have been able to say why it failed.
constexpr std::uintmax_t kFullBytes = 65'536;

}  // namespace

Runner::Runner(RunnerOptions options) : options_(std::move(options)) { unpack_recorder(scratch_ / "python"); }

Homes Runner::new_homes() {
  ++homes_;
  return {.leader = scratch_ / fmt::format("leader-{}", homes_),
          .follower = scratch_ / fmt::format("follower-{}", homes_)};
}

StoredSource Runner::source(const Side& training, const Homes& homes, StoredSource* leader,
                            std::function<bool(const Run&)> wanted) {
  const bool leads = leader == nullptr;
  Producer producer = reruns_of(leader, std::move(wanted));
  producer.write = [this, &training, homes, leads](const Run& run, const std::filesystem::path&, const Trace*) {
    nlohmann::json request = run;
    request.update(places_of(run, run.leader(), leads, homes));
    request["looks_ahead"] = options_.looks_ahead && leads && run.folder().empty();
    if (const auto steps = run.float64 && !run.cuts && logic_steps_ ? logic_steps_ : options_.steps)
      request["steps"] = *steps;
    record(training, request, purpose_of(run));
  };
  return StoredSource(leads ? homes.leader : homes.follower, std::move(producer));
}

void Runner::run_long(const Side& training, nlohmann::json request, const std::string& purpose) {
  const std::filesystem::path pulses = request["pulses"];
  request.update({{"discovers", discovers_.at(&training)}, {"named", scratch_ / "named"}});
  const Finished finished = launch(training, request, purpose, pulses);
  if (!std::filesystem::exists(pulses)) throw never_trained(training, finished);
}

void Runner::record(const Side& training, nlohmann::json request, const std::string& purpose) {
  bool& discovers = discovers_.try_emplace(&training, options_.steps.has_value()).first->second;
  const std::filesystem::path folder = request["trace"];
  const std::filesystem::path named = scratch_ / "named";
  request.update({{"discovers", discovers}, {"named", named}});
  Finished finished = launch(training, request, purpose, folder);
  // The script entered lockstep.record only after it had begun to train, or it never did.
  if (discovers ? std::filesystem::remove(named) : !has_steps(folder)) {
    std::filesystem::remove_all(folder);
    request["discovers"] = discovers = !discovers;
    finished = launch(training, request, purpose, folder);
  }
  if (!has_steps(folder)) throw never_trained(training, finished);
}

nlohmann::json Runner::time(const Side& training, std::int64_t steps, std::int64_t judged) {
  constexpr std::uintmax_t kMostBytes = 100'000'000;
  const std::filesystem::path file = scratch_ / fmt::format("timing-{}.json", runs_);
  nlohmann::json request = Run();
  request.update({{"timing", file}, {"steps", steps}, {"judged", judged}});
  const Finished finished = launch(training, request, ", for its speed", file);
  const nlohmann::json timing =
      nlohmann::json::parse(std::filesystem::exists(file) ? read_file(file, kMostBytes) : "{}");
  if (timing.value("ends", nlohmann::json()).empty()) throw never_trained(training, finished);
  return timing;
}

Finished Runner::launch(const Side& training, nlohmann::json request, const std::string& purpose,
                        const std::filesystem::path& begun) {
  throw_if_interrupted();
  const std::string name = fmt::format("run {}: {}{}", ++runs_, training.label, purpose);
  options_.starting(name);
  const std::string recorder = scratch_ / "python";
  const std::string done = scratch_ / fmt::format("done-{}", runs_);
  request.update({{"done", done}, {"strict", options_.strict}});
  if (options_.seed) request["seed"] = *options_.seed;
  const std::string beat = scratch_ / fmt::format("beat-{}", runs_);
  if (options_.timeout) request["beat"] = beat;
  Vigil vigil({.run = name,
               .progress = options_.progress,
               .announce = options_.starting,
               .pulses = Pulses::file_of(begun, 0),
               .until = request.value<std::int64_t>("until", 0),
               .beat = beat,
               .timeout = options_.timeout});
  const char* path = std::getenv("PYTHONPATH");
  const Finished finished =
      guard_.run(training.launch,
                 {.variables = {{"LOCKSTEP_RUN", request.dump()},
                                {"LOCKSTEP_RECORDER", recorder},
                                {"PYTHONPATH", path != nullptr && *path != 0 ? recorder + ":" + path : recorder}},
                  .log = scratch_ / "output",
                  .done = done,
                  .is_overdue = [&vigil] { return vigil.look(); }},
                 begun, training.is_command);
  // What goes wrong after the judged steps, while it looks ahead, is no failure of those.
  if (request.value("looks_ahead", false) && is_complete(begun)) {
    if (finished.status != 0) failure_ahead_ = finished.output;
    return finished;
  }
  const std::string who = training.label + purpose + (purpose.empty() ? "" : ",");
  if (finished.status != 0 && vigil.has_stalled()) {
    throw std::runtime_error(fmt::format("{} took no step for {}, which is the --timeout. The end of its output:\n{}",
                                         who, so_many(options_.timeout.value_or(0), "second"),
                                         last_words(finished.output)));
  }
  if (finished.status != 0 && std::filesystem::space(recorder).available < kFullBytes)
    throw Exhausted(
        fmt::format("{} is full; set TMPDIR to a larger disk", std::filesystem::temp_directory_path().string()));
  require_success(finished, who);
  return finished;
}

}  // namespace lockstep
