#include "harness/core/diff/runner.hpp"

#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "harness/core/diff/recorder.hpp"
#include "harness/core/system/sockets.hpp"
#include "harness/core/trace/layout.hpp"
#include "harness/core/trace/pulses.hpp"

namespace lockstep {
namespace {

constexpr const char* kHugePages = "THP_MEM_ALLOC_ENABLE";
constexpr const char* kByHand = "by-hand";
constexpr const char* kHoldVariable = "LOCKSTEP_HOLD_FROM";

bool has_steps(const std::filesystem::path& folder) {
  return std::filesystem::exists(folder / layout::kHeader) && Trace(folder).header().steps > 0;
}

bool is_complete(const std::filesystem::path& folder) {
  if (!has_steps(folder)) return false;
  const Header header = Trace(folder).header();
  return header.steps == header.asked;
}

nlohmann::json timing_request(const std::filesystem::path& file, std::int64_t steps, std::int64_t judged) {
  nlohmann::json request = Run();
  request.update({{"timing", file}, {"steps", steps}, {"judged", judged}});
  return request;
}

/// A leader with so many bytes a step holds its tensors, unless the user says otherwise.
std::int64_t hold_from() {
  const char* given = std::getenv(kHoldVariable);
  if (given == nullptr) return kLargeStepBytes;
  std::int64_t bytes = -1;
  const std::string_view text = given;
  if (std::from_chars(text.begin(), text.end(), bytes).ptr != text.end() || bytes < 0)
    throw std::runtime_error(fmt::format("{} is '{}', and must be a whole number of bytes", kHoldVariable, text));
  return bytes;
}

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
    const std::filesystem::path folder = request["trace"];
    Part part{.name = folder,
              .traces = {folder},
              .is_default = run.folder().empty(),
              .finishes = run.folder().empty(),
              .is_guest = run.variation.probe > 1};
    if (request.contains("follow")) part.leader = request["follow"].get<std::string>();
    record(training, request, purpose_of(run), part);
  };
  const std::filesystem::path home = leads ? homes.leader : homes.follower;
  const auto name_of = [home](const Run& run) { return home / run.folder(); };
  producer.reach = [=, this](const Run& run, std::int64_t step) { company_.reach(name_of(run), step); };
  producer.rewind = [=, this](const Run& run) { company_.rewind(name_of(run), 0); };
  return StoredSource(home, std::move(producer));
}

std::runtime_error Runner::never_trained(const Side& training) const {
  return std::runtime_error(
      fmt::format("{} ended without a step of a torch.optim.Optimizer, or updates of its own. It must run Python on "
                  "this machine, without -I, -E or -S, "
                  "or C++ that calls lockstep::Recorder::step, and keep the environment that it is given.{}{}",
                  training.label, output_.empty() ? "" : " The end of its output:\n", last_words(output_)));
}

void Runner::run_long(const Side& training, nlohmann::json request, const std::string& purpose,
                      std::optional<Part> part) {
  const std::filesystem::path pulses = request["pulses"];
  request.update({{"discovers", discovers_.at(&training)}, {"named", scratch_ / "named"}});
  launch(training, request, purpose, pulses, std::move(part));
  if (!std::filesystem::exists(pulses)) throw never_trained(training);
}

void Runner::record(const Side& training, nlohmann::json request, const std::string& purpose, const Part& part) {
  bool& discovers = discovers_.try_emplace(&training, options_.steps.has_value()).first->second;
  const std::filesystem::path folder = request["trace"];
  const std::filesystem::path named = scratch_ / "named";
  request.update({{"discovers", discovers}, {"named", named}});
  const auto launch_once = [&] {
    launch(training, request, purpose, folder, part);
    if (std::filesystem::remove(scratch_ / kByHand))
      throw Habit{.side = &training, .by_hand = true};  // NOLINT(bugprone-std-exception-baseclass): see Habit
  };
  launch_once();
  // The script entered lockstep.record only after it had begun to train, or it never did.
  if (discovers ? std::filesystem::remove(named) : !has_steps(folder)) {
    std::filesystem::remove_all(folder);
    request["discovers"] = discovers = !discovers;
    launch_once();
  }
  if (!has_steps(folder)) throw never_trained(training);
}

nlohmann::json Runner::time(const Side& training, std::int64_t steps, std::int64_t judged, const std::string& purpose) {
  const std::filesystem::path file = scratch_ / fmt::format("timing-{}.json", runs_);
  launch(training, timing_request(file, steps, judged), purpose, file, std::nullopt);
  return timing_of(training, file);
}

std::filesystem::path Runner::join_timed(const Side& training, std::int64_t steps, std::int64_t judged,
                                         const std::optional<std::filesystem::path>& after) {
  const std::filesystem::path file = scratch_ / fmt::format("timing-{}.json", runs_);
  launch(training, timing_request(file, steps, judged), kForSpeed, file,
         Part{.name = file, .leader = after, .first = steps - 1});
  return file;
}

nlohmann::json Runner::timing_of(const Side& training, const std::filesystem::path& name) const {
  constexpr std::uintmax_t kMostBytes = 100'000'000;
  const nlohmann::json timing =
      nlohmann::json::parse(std::filesystem::exists(name) ? read_file(name, kMostBytes) : "{}");
  if (timing.value("ends", nlohmann::json()).empty()) throw never_trained(training);
  return timing;
}

void Runner::launch(const Side& training, const nlohmann::json& request, const std::string& purpose,
                    const std::filesystem::path& begun, std::optional<Part> part) {
  const auto conclude = [this, begun, looks_ahead = request.value("looks_ahead", false)](Start& ended) {
    output_ = ended.finished().output;
    // What goes wrong after the judged steps, while it looks ahead, is no failure of those.
    if (!looks_ahead || !is_complete(begun)) return ended.require_success();
    if (ended.finished().status != 0) failure_ahead_ = output_;
  };
  if (part) {
    part->conclude = conclude;
    return company_.join(*std::move(part), [&](Turn first, bool takes_turns) {
      return start(training, request, purpose, begun, takes_turns ? std::optional(first) : std::nullopt);
    });
  }
  company_.release();
  const std::unique_ptr<Start> alone = start(training, request, purpose, begun, std::nullopt);
  alone->go({});
  conclude(*alone);
}

std::unique_ptr<Start> Runner::start(const Side& training, nlohmann::json request, const std::string& purpose,
                                     const std::filesystem::path& begun, std::optional<Turn> first) {
  throw_if_interrupted();
  const std::string name = fmt::format("run {}: {}{}", ++runs_, training.label, purpose);
  options_.starting(name);
  const std::filesystem::path room = scratch_ / fmt::format("run-{}", runs_);
  std::filesystem::create_directory(room);
  request.update({{"done", room / "done"}, {"strict", options_.strict}, {"switched_off", training.switched_off}});
  request.update({{"by_hand", training.by_hand},
                  {"finds_by_hand", scratch_ / kByHand},
                  {"warm_up", training.warm_up},
                  {"adopts_inputs", options_.adopts_inputs},
                  {"adopts_state", options_.adopts_state}});
  if (options_.seed) request["seed"] = *options_.seed;
  if (options_.timeout) request["beat"] = room / "beat";
  if (first) request.update({{"room", room}, {"hold_from", hold_from()}});
  const std::string recorder = scratch_ / "python";
  const char* path = std::getenv("PYTHONPATH");
  Named<std::string> variables{{"LOCKSTEP_RUN", request.dump()},
                               {"LOCKSTEP_RECORDER", recorder},
                               {"PYTHONPATH", path != nullptr && *path != 0 ? recorder + ":" + path : recorder}};
  // Unless torchrun is told a port, it takes this one, and not the one that its leader's has.
  if (first && first->led != Turn::kEnd) variables.set("PET_MASTER_PORT", std::to_string(free_port()));
  // Large tensors then get huge pages, which take far less time to touch first. Timed runs are left as they ship.
  if (first && !request.contains("timing") && std::getenv(kHugePages) == nullptr) variables.set(kHugePages, "1");
  return std::make_unique<Start>(
      guard_,
      Start::Options{.side = &training,
                     .who = training.label + purpose + (purpose.empty() ? "" : ","),
                     .job = {.variables = std::move(variables), .log = room / "output", .done = room / "done"},
                     .begun = begun,
                     .room = room,
                     .vigil = {.run = name,
                               .progress = options_.progress,
                               .announce = options_.starting,
                               .pulses = Pulses::file_of(begun, 0),
                               .until = request.value<std::int64_t>("until", 0),
                               .beat = room / "beat",
                               .timeout = options_.timeout}},
      first.value_or(Turn()));
}

}  // namespace lockstep
