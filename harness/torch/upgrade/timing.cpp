#include "harness/torch/upgrade/timing.hpp"

#include <fmt/format.h>

#include <ctime>
#include <iostream>
#include <thread>

#include "bench/throughput.hpp"
#include "harness/core/system/process.hpp"
#include "harness/core/trace/trace.hpp"

namespace lockstep {
namespace {

constexpr const char* kReady = "lockstep is warm";
constexpr const char* kRate = "lockstep timed ";

/// OpenMP's threads spin for up to 0.2 s after their work, and would take the cores from the other side's turn.
void wait_until_idle() {
  constexpr int kMostNaps = 30;
  for (int nap = 0; nap < kMostNaps; ++nap) {
    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    if (std::clock() - before < CLOCKS_PER_SEC / 1000) return;
  }
}

class TimedSide {
 public:
  explicit TimedSide(const std::vector<std::string>& command) : path_(command.front()), program_(command) {
    if (!program_.await(kReady)) fail();
  }

  void take_turn() {
    program_.say("");
    const std::optional<std::string> rate = program_.await(kRate);
    if (!rate) fail();
    rates.push_back(std::stod(*rate));
  }

  std::vector<double> rates;

 private:
  [[noreturn]] void fail() {
    throw std::runtime_error(fmt::format("{} could not be timed:\n{}", path_, last_words(program_.output())));
  }

  std::string path_;
  Conversation program_;
};

}  // namespace

void serve_turns(const Case& chosen) {
  time_alone(chosen, [](const Repetition& repetition) {
    const auto answer = [](const std::string& text) {
      wait_until_idle();
      std::cout << "\n" + text + "\n" << std::flush;  // on a line of its own, whatever the scenario has printed
    };
    answer(kReady);
    for (std::string line; std::getline(std::cin, line);) answer(kRate + fmt::to_string(repetition()));
  });
}

void time_in_turns(const std::vector<std::string>& from, const std::vector<std::string>& to, Upgrade& upgrade) {
  TimedSide old_side(from);
  TimedSide new_side(to);
  std::vector<double> speedups;
  for (int turn = 0; turn < kRepetitions; ++turn) {
    // Neither always goes first, so that a machine which drifts favours neither.
    (turn % 2 == 0 ? old_side : new_side).take_turn();
    (turn % 2 == 0 ? new_side : old_side).take_turn();
    speedups.push_back(new_side.rates.back() / old_side.rates.back());
  }
  upgrade.from.samples_per_second = Spread::of(old_side.rates);
  upgrade.to.samples_per_second = Spread::of(new_side.rates);
  upgrade.speedup = Spread::of(speedups);
  upgrade.repetitions = kRepetitions;
}

}  // namespace lockstep
