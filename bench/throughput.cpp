#include "bench/throughput.hpp"

#include <benchmark/benchmark.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <exception>

#include "harness/torch/gpu/gpu.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/peak_memory.hpp"

namespace lockstep {
namespace {

constexpr double kRepetitionSeconds = 0.25;

struct Entrant {
  std::string name;
  std::unique_ptr<Training> trainer;
  std::int64_t batch = 0;
  std::int64_t steps = 1;     ///< in each repetition
  std::vector<double> rates;  ///< samples a second, for each repetition
  Memory memory;
};

TrainingConfig timed_config(const Case& chosen) {
  TrainingConfig config = chosen.config;
  config.timed = true;
  return config;
}

/// The first steps allocate, and pick kernels. Doubling from there warms up while it finds a repetition's length.
Entrant warmed_up(const Case& chosen) {
  Entrant entrant{.name = chosen.name, .trainer = chosen.candidate(timed_config(chosen)), .batch = chosen.config.batch};
  entrant.trainer->train(DataLoader::kStepsPerEpoch);
  double seconds = entrant.trainer->train(entrant.steps);
  while (seconds < kRepetitionSeconds / 2) {
    entrant.steps *= 2;
    seconds = entrant.trainer->train(entrant.steps);
  }
  entrant.steps =
      static_cast<std::int64_t>(std::ceil(static_cast<double>(entrant.steps) * kRepetitionSeconds / seconds));
  return entrant;
}

/// Its speed with deterministic kernels over that without, in short turns. Both trainers are made afresh, since a mode
/// may have settled on its kernels, and so that both take the same steps.
double deterministic_ratio(const Case& chosen, std::int64_t steps) {
  std::array<std::unique_ptr<Training>, 2> trainers;
  const auto seconds = [&](bool deterministic, std::int64_t count) {
    std::optional<Determinism> determinism;
    if (deterministic) determinism.emplace();
    std::unique_ptr<Training>& trainer = trainers.at(deterministic ? 1 : 0);
    if (!trainer) trainer = chosen.candidate(timed_config(chosen));
    return trainer->train(count);
  };
  for (const bool deterministic : {false, true}) seconds(deterministic, DataLoader::kStepsPerEpoch);
  std::vector<double> ratios;
  for (int turn = 0; turn < kRepetitions; ++turn) {
    const bool careful_first = turn % 2 == 0;
    const double first = seconds(careful_first, steps);
    const double second = seconds(!careful_first, steps);
    ratios.push_back(careful_first ? second / first : first / second);
  }
  return Spread::of(ratios).median;
}

class Collector final : public benchmark::BenchmarkReporter {
 public:
  explicit Collector(std::vector<Entrant>& entrants) : entrants_(&entrants) {}

  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.run_type != Run::RT_Iteration) continue;
      Entrant& entrant = entrants_->at(run.family_index);
      entrant.rates.push_back(static_cast<double>(entrant.batch * entrant.steps) / run.real_accumulated_time);
    }
  }

 private:
  std::vector<Entrant>* entrants_;
};

void race(std::vector<Entrant>& entrants, const Progress& progress) {
  static std::string program = "lockstep";
  static std::string interleave = "--benchmark_enable_random_interleaving=true";
  std::array arguments{program.data(), interleave.data()};
  int count = arguments.size();
  benchmark::Initialize(&count, arguments.data());
  const auto clear = c10::make_scope_exit(benchmark::ClearRegisteredBenchmarks);

  std::size_t done = 0;
  std::exception_ptr failure;  // the library is not built to be thrown through
  for (Entrant& entrant : entrants) {
    const auto repetition = [&](benchmark::State& state) {
      progress(fmt::format("{}: timing, {} of {}", entrant.name, ++done, entrants.size() * kRepetitions));
      while (state.KeepRunning()) {
        try {
          state.SetIterationTime(failure ? 1 : entrant.trainer->train(entrant.steps));
        } catch (const std::exception&) {
          failure = std::current_exception();
        }
      }
    };
    // NOLINTNEXTLINE(readability-redundant-string-cstr): Debian 12's version takes no string
    benchmark::RegisterBenchmark(entrant.name.c_str(), repetition)
        ->Iterations(1)
        ->Repetitions(kRepetitions)
        ->UseManualTime();
  }
  Collector collector(entrants);
  benchmark::RunSpecifiedBenchmarks(&collector, ".");
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

void time_alone(const Case& chosen, const std::function<void(const Repetition&)>& use) {
  refuse_simulated(chosen);
  const Production production;
  const Entrant entrant = warmed_up(chosen);
  use([&] { return static_cast<double>(entrant.batch * entrant.steps) / entrant.trainer->train(entrant.steps); });
}

void refuse_simulated(const Case& chosen) {
  if (chosen.config.device.is_cuda() && gpu::simulated())
    throw UsageError(chosen.name + " would run on a simulated GPU, which is never timed");
}

std::vector<Speed> measure_throughput(const std::vector<const Case*>& cases, const Progress& progress) {
  const Production production;
  std::vector<Entrant> entrants;
  const auto enter = [&](const Case& chosen) {
    progress(chosen.name + ": warming up");
    const Memory memory = memory_of(chosen, timed_config(chosen));
    entrants.emplace_back(warmed_up(chosen)).memory = memory;
  };
  enter(cases.front()->plain());
  for (const Case* chosen : cases) {
    if (!chosen->config.modes.empty()) enter(*chosen);
  }
  race(entrants, progress);

  for (Entrant& entrant : entrants) entrant.trainer.reset();

  std::vector<Speed> speeds;
  for (const Case* chosen : cases) {
    const Entrant& entrant = *std::ranges::find(entrants, chosen->name, &Entrant::name);
    const std::vector<double>& rates = entrant.rates;
    std::vector<double> speedups(rates.size());
    std::ranges::transform(rates, entrants.front().rates, speedups.begin(), std::divides<>());
    progress(chosen->name + ": timing with deterministic kernels");
    speeds.push_back({.series = chosen->series(),
                      .members = chosen->config.members,
                      .replicas = chosen->config.replicas,
                      .samples_per_second = Spread::of(rates),
                      .speedup = Spread::of(speedups),
                      .repetitions = kRepetitions,
                      .peak_bytes = entrant.memory.peak,
                      .deterministic_ratio = deterministic_ratio(*chosen, (entrant.steps / 5) + 1),
                      .held_bytes = entrant.memory.held});
  }
  return speeds;
}

}  // namespace lockstep
