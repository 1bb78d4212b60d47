#include "harness/torch/run/recording.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "harness/core/report/json.hpp"
#include "harness/core/sources/compare.hpp"
#include "harness/core/sources/recording.hpp"
#include "harness/torch/run/check.hpp"
#include "harness/torch/run/environment.hpp"
#include "harness/torch/run/live_source.hpp"
#include "harness/torch/train/records.hpp"
#include "harness/torch/train/stock_draws.hpp"
#include "harness/torch/train/vetting.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::json;

/// The case that a trace holds, if `follower` is the plain reference to it. The reference must know the same recipe,
/// batches and contract, so it takes the leader's flags. Only the device and the folder of the data may be its own.
std::optional<Case> leading_case(const Case& follower, const Trace& leader) {
  const std::string* name = leader.header().env.find("case");
  if (!follower.config.modes.empty() && name != nullptr && *name != follower.name) {
    throw UsageError(
        fmt::format("--follow {} is a trace of {}, and following it would hide what is stale in {}; record the mode "
                    "first, and let the reference follow",
                    leader.folder().string(), *name, follower.name));
  }
  if (!follower.config.modes.empty() || leader.header().run.empty() || name == nullptr || *name == follower.name)
    return std::nullopt;
  if (!name->starts_with(follower.scenario() + "/"))
    throw UsageError(fmt::format("--follow {} is a trace of {}, and not of a mode of {}", leader.folder().string(),
                                 *name, follower.scenario()));
  const Json own = RunSpec(follower.options);
  const Json usual = RunSpec();
  Json spec = Json::parse(leader.header().run);
  for (const auto& [field, value] : own.items()) {
    if (value == usual.value(field, Json()) || field == "plant_overflow" || field == "follow" || field == "variation")
      continue;
    if (field != "device" && field != "data" && field != "steps" && value != spec.value(field, Json())) {
      throw UsageError(fmt::format("--follow {} was recorded with another --{}; leave that flag out",
                                   leader.folder().string(), field == "all_float64" ? "precision" : field));
    }
    spec[field] = value;
  }
  Case led = Case::make(*name, spec.get<RunSpec>());
  if (follower.options.strict) led.config.contract = {};
  return led;
}

/// Writes any run of one case.
class CaseRecorder {
 public:
  CaseRecorder(const Case& chosen, const Trace* leader, Progress progress)
      : chosen_(chosen),
        led_(leader != nullptr ? leading_case(chosen, *leader) : std::nullopt),
        progress_(std::move(progress)) {
    const Case& trained = led_ ? *led_ : chosen;
    if (led_ && led_->unavailable)
      throw UsageError(fmt::format("the reference cannot follow {}: {}", led_->name, *led_->unavailable));
    config_ = trained.config;
    vet_scenario(config_);
    if (trained.options.all_float64) config_.storage = config_.arithmetic = Precision::Float64;
    const StockDraws draws = find_stock_draws(config_);
    if (const SkipReason unfit = why_model_is_unfit(config_, draws))
      throw UsageError(fmt::format("{} cannot be recorded: {}", trained.name, *unfit));
    config_.stock_draws = draws.axes;
    own_noise_ = draws.unkeyed.has_value();
    const auto make = [this](const TrainingConfig& config) {
      std::unique_ptr<Training> made = chosen_.candidate(config);
      latest_ = made.get();
      return made;
    };
    source_.emplace(config_, make, progress_,
                    chosen.options.operator_log.empty() ? LiveSource::Watch::All : LiveSource::Watch::None);
  }

  [[nodiscard]] bool is_plain_follower() const { return led_.has_value(); }
  /// Then no two runs have the same noise, and only the drift rules can allow for that.
  [[nodiscard]] bool draws_own_noise() const { return own_noise_; }
  LiveSource& source() { return *source_; }

  void write(const Run& run, const Trace* leader, TraceWriter& trace) {
    const std::int64_t steps = std::min(chosen_.options.steps, leader != nullptr ? leader->header().steps : kMostSteps);
    const Recording recording{.run = run, .steps = steps, .leader = leader, .progress = progress_};
    describe(run, leader, trace.header);
    if (led_) return record_following(*source_->follow(run), recording, trace);
    chosen_.options.variation = run.variation;
    const std::unique_ptr<Trainer> trainer = source_->lead(run);
    record_run(*trainer, recording, trace);
    if (const auto transport = latest_->transport()) trace.header.placements = transport->placements;
  }

 private:
  void describe(const Run& run, const Trace* leader, Header& header) const {
    header.env = describe_environment();
    header.env.merge(
        {{"case", chosen_.name}, {"seed", std::to_string(config_.seed)}, {"device", config_.device.str()}});
    header.records.insert({Kind::Noise, Kind::GradientNorm, Kind::Export});
    if (run.cuts) header.records.insert(Kind::Cut);
    if (led_ || leader == nullptr || has_the_leaders_samples(*leader)) header.records.insert(Kind::Evaluation);
    header.setup = config_.setup();
    header.precision = run.float64                      ? Precision::Float64
                       : led_ && !run.variation.lowered ? config_.storage
                                                        : config_.arithmetic;

    RunSpec spec = led_ ? led_->options : chosen_.options;
    if (config_.replicas > 1 || config_.distributed) spec.replicas = config_.replicas;
    spec.follow = spec.operator_log = "";
    header.run = Json(spec).dump(-1, ' ', false, Json::error_handler_t::replace);

    if (own_noise_) header.declares.insert(declared::kOwnNoise);
    if (config_.contract != Contract{} && (leader == nullptr || led_))
      header.declares.insert(led_ ? declared::kAdoptedBatchNorm : declared::kLocalBatchNorm);
    if (leader != nullptr && !led_) header.declares.insert(declared::kAdoptedInputs);
  }

  /// A mode that follows itself takes the inputs of each step from the trace, but must draw those of an evaluation.
  [[nodiscard]] bool has_the_leaders_samples(const Trace& leader) const {
    const Record first = leader.read(0).taken;
    const Array* theirs = first.find("input/sample");
    return theirs != nullptr && same_bits(*theirs, as_record({{"", DataLoader(config_).samples(0, config_.seed)}})[""]);
  }

  Case chosen_;
  std::optional<Case> led_;
  Progress progress_;
  TrainingConfig config_;
  bool own_noise_ = false;
  std::optional<LiveSource> source_;
  const Training* latest_ = nullptr;
};

void write_within(CaseRecorder& recorder, const Run& run, const Trace* leader, const std::filesystem::path& folder) {
  TraceWriter trace(folder, /*overwrite=*/false);
  recorder.write(run, leader, trace);
  trace.close();
}

void add_runs_of_the_mode(CaseRecorder& recorder, TraceWriter& trace) {
  const auto add = [&](const Run& run) { write_within(recorder, run, nullptr, trace.folder() / run.folder()); };
  if (trace.header.setup.has_float64) add({.float64 = true});
  if (trace.header.setup.formats.storage != Precision::Float64) {
    add({.cuts = true});
    trace.header.declares.insert(declared::kHasCuts);
  }
  if (const std::optional<Judgement> audit = recorder.source().audit(trace.header.steps))
    trace.header.audit = Json(*audit).dump();
  for (const Run& run : {Run{.repeat = 1}, Run{.repeat = 2}}) add(run);
  trace.header.unrepeatable = recorder.source().why_unrepeatable();
  trace.header.notes = recorder.source().notes();
}

/// Only the checks know how many probes they need, so they are run once, for the runs that they ask for.
void add_runs_of_the_reference(CaseRecorder& recorder, StoredSource& leader, const TraceWriter& trace) {
  StoredSource own(
      trace.folder(),
      {.offers = [&](const Run& run) { return run.repeat == 0 && leader.offers(run.leader()); },
       .write = [&](const Run& run, const std::filesystem::path& folder,
                    const Trace*) { write_within(recorder, run, leader.trace_of(run.leader()), folder); }});
  compare_traces(own, leader, {});
}

}  // namespace

bool can_follow_itself(const TrainingConfig& config, const Run& run) {
  return run.repeat == 0 && !run.cuts && (run.variation.probe == 0 || !config.has(Feature::FusesUpdate));
}

void record_case(const Case& chosen, const Run& run, bool all_runs, TraceWriter& trace, const Progress& progress) {
  std::optional<StoredSource> leader;
  if (!chosen.options.follow.empty()) leader.emplace(chosen.options.follow);
  const Trace* followed = leader ? &leader->trace() : nullptr;
  if (followed != nullptr && followed->header().steps == 0)
    throw UsageError(fmt::format("--follow {} has no step to follow", chosen.options.follow));
  CaseRecorder recorder(chosen, followed, [&](const std::string& doing) { progress(chosen.name + ": " + doing); });
  recorder.write(run, followed, trace);
  if (recorder.draws_own_noise()) return;
  if (all_runs) add_runs_of_the_mode(recorder, trace);
  if (recorder.is_plain_follower() && (leader->offers({.float64 = true}) || leader->offers({.cuts = true})))
    add_runs_of_the_reference(recorder, *leader, trace);
}

}  // namespace lockstep
