// The C++ side of side_by_side.py. For each line `CASE MEMBERS REPLICAS SIZE DEVICE STEPS` it trains so many steps, and
// prints the seconds; for no steps, the bytes that it holds and its peak. The mode may be `bare`. The case `peak` does
// kPeakWork floating-point operations a step.

#include <ATen/Version.h>
#include <fmt/format.h>

#include <iostream>
#include <lockstep/check.hpp>
#include <thread>

#include "bench/peers/bare_loops.hpp"
#include "harness/core/judge/vector_units.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/ranks.hpp"
#include "harness/torch/train/stopwatch.hpp"

namespace lockstep {
namespace {

using Timer = std::function<double(std::int64_t steps)>;

constexpr std::int64_t kPeakWork = 96'000'000;

/// Inside a function template, g++ would take such a type for a plain float.
template <int kBytes>
struct Register {
  using Floats [[gnu::vector_size(kBytes)]] = float;
};

/// Independent multiply-adds in twelve registers of this width, which is enough to hide their latency.
template <int kBytes>
void multiply_and_add(std::int64_t operations) {
  using Vector = Register<kBytes>::Floats;
  Vector sums[12];
  volatile float factor = 0.5;
  const Vector factors = Vector{} + factor;
  for (float start = 0; Vector& sum : sums) sum = factors + start++;
  for (std::int64_t done = 0; done < operations; done += sizeof sums / 2) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = (sum * factors) + factors;
  }
  for (const Vector& sum : sums) factor = sum[0] + sum[kBytes / 4 - 1];
}

double peak(std::int64_t steps) {
  return seconds_of({}, [&] {
    const int count = at::get_num_threads();
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < count; ++thread) {
      threads.emplace_back([share = steps * kPeakWork / count] {
        const bool wide = at::get_cpu_capability() == "AVX512";
        vectorised([&] { wide ? multiply_and_add<64>(share) : multiply_and_add<32>(share); });
      });
    }
  });
}

Timer timer_of(const std::string& name, const Options& options) {
  if (name == "peak") return peak;
  const std::string scenario = name.substr(0, name.find('/'));
  const bool bare = name.ends_with("/bare");
  const Case chosen = Case::make(bare ? scenario + "/reference" : name, options);
  TrainingConfig config = chosen.config;
  config.timed = true;
  if (!bare)
    return [trainer = std::shared_ptr(chosen.candidate(config))](std::int64_t steps) { return trainer->train(steps); };
  return [config, step = bare_loop(scenario, config)](std::int64_t steps) {
    return seconds_of(config, [&] {
      for (std::int64_t i = 0; i < steps; ++i) step();
    });
  };
}

void serve() {
  const Ranks ranks({});
  const Production production;
  std::map<std::string, Timer> timers;
  std::string name;
  Options options;
  for (std::int64_t members = 0, replicas = 0, steps = 0;
       std::cin >> name >> members >> replicas >> options.size >> options.device >> steps;) {
    options.members = members > 0 ? std::optional(members) : std::nullopt;
    options.replicas = replicas > 0 ? std::optional(replicas) : std::nullopt;
    if (steps == 0) {
      Case chosen = Case::make(name, options);
      chosen.config.timed = true;
      const Memory memory = memory_of(chosen, chosen.config);
      std::cout << memory.held << ' ' << memory.peak << '\n' << std::flush;
      continue;
    }
    Timer& timer = timers[name + std::to_string(members)];
    if (!timer) timer = timer_of(name, options);
    std::cout << timer(steps) << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace lockstep

int main() {
  lockstep::serve_if_rank();
  lockstep::serve();
}
