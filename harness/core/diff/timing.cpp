#include "harness/core/diff/timing.hpp"

#include <nlohmann/json.hpp>

#include "harness/core/diff/stopwatch.hpp"

namespace lockstep {
namespace {

/// A step whose samples no hook saw counts as one.
double samples_in(const Header& header) {
  const std::string* samples = header.env.find("samples");
  return samples != nullptr ? std::max(1.0, std::stod(*samples)) : 1;
}

}  // namespace

void answer_timing_request(const Speed& speed) {
  const char* text = std::getenv("LOCKSTEP_RUN");
  const nlohmann::json request = nlohmann::json::parse(text != nullptr ? text : "{}");
  if (!request.contains("timing")) return;
  const nlohmann::json timing{{"ends", {0, 1 / speed.samples_per_second.median}}, {"peak_bytes", speed.peak_bytes}};
  replace_file(request["timing"].get<std::string>(), {timing.dump()});
}

void add_speed(Runner& runner, const Side& reference, const Side& candidate, const Header& header, bool in_turns,
               CaseResult& result) {
  const std::int64_t steps = header.start + header.steps;
  const std::string* updates = header.env.find("updates");
  const std::int64_t judged = updates != nullptr ? std::stoll(*updates) : steps;
  const Race found = race(runner, reference, candidate, {.steps = steps, .judged = judged, .in_turns = in_turns});
  const auto again = [&] {
    return found.runs.size() > 1 ? found.runs.back().candidate : runner.time(candidate, judged, judged);
  };
  judge_unwatched(found.runs, header, again, result);
  if (result.finding) return;
  if (found.candidate.empty()) {
    result.notes.emplace_back("A training of one step cannot be timed.");
    return;
  }
  std::vector<double> rates;
  for (const double seconds : found.candidate) rates.push_back(samples_in(header) / seconds);
  Speed speed{.replicas = std::max<std::int64_t>(1, header.setup.replicas),
              .samples_per_second = Spread::of(rates),
              .speedup = Spread::of(found.speedups()),
              .repetitions = std::ssize(rates),
              .reference_peak_bytes = 0};
  for (const auto& [plain, fast] : found.runs) {
    speed.peak_bytes = std::max<std::int64_t>(speed.peak_bytes, fast.at("peak_bytes"));
    speed.reference_peak_bytes = std::max<std::int64_t>(*speed.reference_peak_bytes, plain.at("peak_bytes"));
  }
  result.speed = speed;
}

}  // namespace lockstep
