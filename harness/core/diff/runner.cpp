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

}  // namespace

Runner::Runner(RunnerOptions options) : options_(std::move(options)) { unpack_recorder(scratch_ / "python"); }

StoredSource Runner::source(const Side& training, StoredSource* leader, std::function<bool(const Run&)> wanted) {
  const std::filesystem::path home =
      scratch_ / fmt::format("{}-{}", leader != nullptr ? "follower" : "leader", ++sources_);
  const auto offers = [leader, wanted = std::move(wanted)](const Run& run) {
    return wanted(run) && run.repeat == 0 && (run.cuts || !run.variation.lowered) &&
           (leader != nullptr ? leader->offers(run.leader()) : run.variation.probe == 0);
  };
  const auto leader_of = [leader](const Run& run) -> const Trace* {
    return leader != nullptr ? leader->trace_of(run.leader()) : nullptr;
  };
  const auto discovers = std::make_shared<bool>(options_.steps.has_value());
  const auto write = [=, this](const Run& run, const std::filesystem::path& folder) {
    nlohmann::json request = run;
    request["trace"] = folder;
    if (leader != nullptr) request["follow"] = leader_of(run)->folder();
    if (leader == nullptr && folder != home) request["twin"] = home;
    record(training, request, purpose_of(run), *discovers);
  };
  return StoredSource(home, {.offers = offers, .write = write, .leader_of = leader_of});
}

void Runner::record(const Side& training, nlohmann::json request, const std::string& purpose, bool& discovers) {
  const std::filesystem::path folder = request["trace"];
  const std::filesystem::path named = scratch_ / "named";
  request.update({{"discovers", discovers}, {"named", named}});
  if (options_.steps) request["steps"] = *options_.steps;
  Finished finished = launch(training, request, purpose);
  // The script entered lockstep.record only after it had begun to train, or it never did.
  if (discovers ? std::filesystem::remove(named) : !has_steps(folder)) {
    std::filesystem::remove_all(folder);
    request["discovers"] = discovers = !discovers;
    finished = launch(training, request, purpose);
  }
  if (!has_steps(folder)) throw never_trained(training, finished);
}

nlohmann::json Runner::time(const Side& training, std::int64_t steps, std::int64_t judged) {
  constexpr std::uintmax_t kMostBytes = 100'000'000;
  const std::filesystem::path file = scratch_ / fmt::format("timing-{}.json", runs_);
  nlohmann::json request = Run();
  request.update({{"timing", file}, {"steps", steps}, {"judged", judged}});
  const Finished finished = launch(training, request, ", for its speed");
  if (!std::filesystem::exists(file)) throw never_trained(training, finished);
  return nlohmann::json::parse(read_file(file, kMostBytes));
}

Finished Runner::launch(const Side& training, nlohmann::json request, const std::string& purpose) {
  throw_if_interrupted();
  options_.starting(fmt::format("run {}: {}{}", ++runs_, training.label, purpose));
  const std::string recorder = scratch_ / "python";
  const std::string done = scratch_ / fmt::format("done-{}", runs_);
  request.update({{"done", done}, {"strict", options_.strict}});
  if (options_.seed) request["seed"] = *options_.seed;
  const char* path = std::getenv("PYTHONPATH");
  const Finished finished =
      training.launch({.variables = {{"LOCKSTEP_RUN", request.dump()},
                                     {"LOCKSTEP_RECORDER", recorder},
                                     {"PYTHONPATH", path != nullptr && *path != 0 ? recorder + ":" + path : recorder}},
                       .log = scratch_ / "output",
                       .done = done});
  require_success(finished, training.label + purpose + (purpose.empty() ? "" : ","));
  return finished;
}

}  // namespace lockstep
