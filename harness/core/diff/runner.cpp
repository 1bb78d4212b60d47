#include "harness/core/diff/runner.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "harness/core/diff/recorder.hpp"
#include "harness/core/trace/layout.hpp"

namespace lockstep {
namespace {

std::string purpose_of(const Run& run) {
  std::string words = run.cuts ? ", layer by layer" : "";
  if (run.float64) words += ", in float64";
  if (run.variation.lowered) words += ", in the candidate's format";
  if (run.variation.reach > 0) words += ", again";
  if (run.variation.probe > 0) words += ", with other rounding";
  if (run.variation.rounded) words += ", with what it rounded early moved";
  return words;
}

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

StoredSource Runner::source(const Side& training, StoredSource* leader, std::function<bool(const Run&)> wanted) {
  const std::filesystem::path home =
      scratch_ / fmt::format("{}-{}", leader != nullptr ? "follower" : "leader", ++sources_);
  if (leader != nullptr) latest_follower_ = home;
  const auto offers = [leader, wanted = std::move(wanted)](const Run& run) {
    return wanted(run) && run.repeat == 0 && (run.cuts || !run.variation.lowered) &&
           (leader != nullptr ? leader->offers(run.leader()) : run.variation.probe == 0);
  };
  const auto leader_of = [leader](StoredSource& own, const Run& run) -> const Trace* {
    if (leader != nullptr) return leader->trace_of(run.leader());
    return run.variation.rounded ? own.trace_of(run.leader()) : nullptr;  // that probe follows the leader itself
  };
  const auto discovers = std::make_shared<bool>(options_.steps.has_value());
  const auto write = [=, this](const Run& run, const std::filesystem::path& folder, const Trace* followed) {
    nlohmann::json request = run;
    request["trace"] = folder;
    if (followed != nullptr) {
      request["follow"] = followed->folder();
      if (leader == nullptr) request["peer"] = latest_follower_ / run.leader().folder();
    } else if (folder != home) {
      request["twin"] = home;
    } else {
      request["looks_ahead"] = options_.looks_ahead;
    }
    record(training, request, purpose_of(run), *discovers);
  };
  return StoredSource(home, {.offers = offers, .write = write, .leader_of = leader_of});
}

void Runner::record(const Side& training, nlohmann::json request, const std::string& purpose, bool& discovers) {
  const std::filesystem::path folder = request["trace"];
  const std::filesystem::path named = scratch_ / "named";
  request.update({{"discovers", discovers}, {"named", named}});
  if (options_.steps) request["steps"] = *options_.steps;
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
  options_.starting(fmt::format("run {}: {}{}", ++runs_, training.label, purpose));
  const std::string recorder = scratch_ / "python";
  const std::string done = scratch_ / fmt::format("done-{}", runs_);
  request.update({{"done", done}, {"strict", options_.strict}});
  if (options_.seed) request["seed"] = *options_.seed;
  const char* path = std::getenv("PYTHONPATH");
  const Finished finished =
      guard_.run(training.launch,
                 {.variables = {{"LOCKSTEP_RUN", request.dump()},
                                {"LOCKSTEP_RECORDER", recorder},
                                {"PYTHONPATH", path != nullptr && *path != 0 ? recorder + ":" + path : recorder}},
                  .log = scratch_ / "output",
                  .done = done},
                 begun, training.is_command);
  // What goes wrong after the judged steps, while it looks ahead, is no failure of those.
  if (request.value("looks_ahead", false) && is_complete(begun)) {
    if (finished.status != 0) failure_ahead_ = finished.output;
    return finished;
  }
  if (finished.status != 0 && std::filesystem::space(recorder).available < kFullBytes)
    throw Exhausted(
        fmt::format("{} is full; set TMPDIR to a larger disk", std::filesystem::temp_directory_path().string()));
  require_success(finished, training.label + purpose + (purpose.empty() ? "" : ","));
  return finished;
}

}  // namespace lockstep
