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

std::vector<std::string> with_flag(std::vector<std::string> command, const char* flag) {
  command.emplace_back(flag);
  return command;
}

class TimedSide {
 public:
  explicit TimedSide(std::vector<std::string> command)
      : command_(std::move(command)),
        program_(with_flag(command_, "--time-in-turns")),
        serves_(program_.await(kReady).has_value()) {}

  void take_turn() { rates.push_back(std::stod(serves_ ? ask() : start_afresh())); }

  std::vector<double> rates;

 private:
  std::string ask() {
    program_.say("");
    if (std::optional<std::string> rate = program_.await(kRate)) return *rate;
    fail(program_.output());
  }

  /// A build of lockstep's first release can only time itself once.
  [[nodiscard]] std::string start_afresh() const {
    if (const Finished run = run_process(with_flag(command_, "--time")); run.status != 0) fail(run.output);
    return Trace(command_.back()).header().env["samples_per_second"];
  }

  [[noreturn]] void fail(const std::string& output) const {
    throw std::runtime_error(fmt::format("{} could not be timed:\n{}", command_.front(), last_words(output)));
  }

  std::vector<std::string> command_;
  Conversation program_;
  bool serves_;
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
