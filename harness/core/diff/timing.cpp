#include "harness/core/diff/timing.hpp"

#include <nlohmann/json.hpp>

#include "harness/core/diff/unwatched.hpp"

namespace lockstep {
namespace {

constexpr std::int64_t kTimedSteps = 12;
constexpr std::size_t kFewestTimed = 3;

/// The first step has no start to count from. The second may still warm up, and is left out where it can be.
std::vector<double> step_seconds(const nlohmann::json& timing) {
  const std::vector<double> ends = timing.at("ends");
  std::vector<double> seconds;
  for (std::size_t step = ends.size() > kFewestTimed + 1 ? 2 : 1; step < ends.size(); ++step)
    seconds.push_back(ends[step] - ends[step - 1]);
  return seconds;
}

/// A step whose samples no hook saw counts as one.
double samples_in(const Header& header) {
  const std::string* samples = header.env.find("samples");
  return samples != nullptr ? std::max(1.0, std::stod(*samples)) : 1;
}

}  // namespace

double seconds_of_a_step(Runner& runner, const Side& side, std::int64_t steps) {
  const std::vector<double> seconds = step_seconds(runner.time(side, std::max(kTimedSteps, steps), 1));
  if (seconds.empty()) throw std::runtime_error(side.label + " takes one step, which cannot be timed");
  return Spread::of(seconds).low;
}

void answer_timing_request(const Speed& speed) {
  const char* text = std::getenv("LOCKSTEP_RUN");
  const nlohmann::json request = nlohmann::json::parse(text != nullptr ? text : "{}");
  if (!request.contains("timing")) return;
  const nlohmann::json timing{{"ends", {0, 1 / speed.samples_per_second.median}}, {"peak_bytes", speed.peak_bytes}};
  replace_file(request["timing"].get<std::string>(), {timing.dump()});
}

void add_speed(Runner& runner, const Side& reference, const Side& candidate, const Header& header, CaseResult& result) {
  const std::int64_t judged = header.start + header.steps;
  const std::string* updates = header.env.find("updates");
  const auto time = [&](const Side& side) {
    return runner.time(side, std::max(kTimedSteps, judged), updates != nullptr ? std::stoll(*updates) : judged);
  };
  Speed speed{.replicas = std::max<std::int64_t>(1, header.setup.replicas), .reference_peak_bytes = 0};
  std::vector<double> rates;
  std::vector<double> speedups;
  std::vector<TimedPair> pairs;
  // Each side goes first once, so that a machine which warms up or slows down favours neither.
  for (const bool reference_first : {true, false}) {
    const nlohmann::json first = time(reference_first ? reference : candidate);
    const nlohmann::json second = time(reference_first ? candidate : reference);
    const auto [plain, fast] = reference_first ? std::pair{&first, &second} : std::pair{&second, &first};
    pairs.push_back({.reference = *plain, .candidate = *fast});
    const std::vector<double> slow_steps = step_seconds(*plain);
    const std::vector<double> fast_steps = step_seconds(*fast);
    for (std::size_t step = 0; step < std::min(slow_steps.size(), fast_steps.size()); ++step) {
      rates.push_back(samples_in(header) / fast_steps[step]);
      speedups.push_back(slow_steps[step] / fast_steps[step]);
    }
    speed.peak_bytes = std::max<std::int64_t>(speed.peak_bytes, fast->at("peak_bytes"));
    speed.reference_peak_bytes = std::max<std::int64_t>(*speed.reference_peak_bytes, plain->at("peak_bytes"));
  }
  judge_unwatched(pairs, header, result);
  if (result.finding) return;
  if (rates.empty()) {
    result.notes.emplace_back("A training of one step cannot be timed.");
    return;
  }
  speed.samples_per_second = Spread::of(rates);
  speed.speedup = Spread::of(speedups);
  speed.repetitions = std::ssize(rates);
  result.speed = speed;
}

}  // namespace lockstep
