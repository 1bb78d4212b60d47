// What the usual checks make of the faults and harmless changes: lockstep_baselines [SEEDS] runs each beside the plain
// reference, both free and in the working precision, and prints on how many seeds each check raises an alarm.

#include <fmt/format.h>

#include <lockstep/check.hpp>

#include "harness/core/trace/key.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/ranks.hpp"
#include "harness/torch/run/selection.hpp"

namespace lockstep {
namespace {

// torch.testing.assert_close's defaults for float32.
constexpr double kRelative = 1.3e-6;
constexpr double kAbsolute = 1e-5;
constexpr double kBand = 0.05;

struct Alarms {
  int assert_close = 0;
  int loss_band = 0;
};

bool is_close(const Tensors& reference, const Tensors& candidate) {
  return std::ranges::all_of(reference, [&](const auto& item) {
    const Kind kind = kind_of(item.first);
    if (kind != Kind::Loss && kind != Kind::Gradient && kind != Kind::Parameter) return true;
    const at::Tensor* other = candidate.find(item.first);
    return other != nullptr && other->to(item.second.options()).allclose(item.second, kRelative, kAbsolute);
  });
}

void run_beside(const Case& chosen, Alarms& alarms) {
  const Determinism determinism;
  const std::unique_ptr<Training> candidate = chosen.candidate(chosen.config);
  TrainingConfig plain = chosen.config;
  plain.contract = {};
  const std::unique_ptr<Training> reference = registry().reference(plain);
  bool close = true;
  bool in_band = true;
  for (std::int64_t step = 0; step < chosen.options.steps; ++step) {
    candidate->enter();
    const Tensors led = candidate->step();
    const Tensors own = reference->step();
    close = close && is_close(own, led);
    in_band = in_band && std::abs((led["loss"].item<double>() / own["loss"].item<double>()) - 1) <= kBand;
  }
  alarms.assert_close += close ? 0 : 1;
  alarms.loss_band += in_band ? 0 : 1;
}

void compare(int seeds) {
  const Ranks ranks({});
  std::map<bool, Alarms> totals;
  std::map<bool, int> runs;
  fmt::print("{:<30} {:<9} {:>12} {:>9}\n", "change", "is", "assert_close", "loss band");
  for (const auto& [name, fault] : registry().faults) {
    Alarms alarms;
    for (int seed = 0; seed < seeds; ++seed) run_beside(select_faults({name}, Options{{.seed = seed}}).front(), alarms);
    fmt::print("{:<30} {:<9} {:>12} {:>9}\n", name, fault.harmless() ? "harmless" : "a fault", alarms.assert_close,
               alarms.loss_band);
    totals[fault.harmless()].assert_close += alarms.assert_close;
    totals[fault.harmless()].loss_band += alarms.loss_band;
    runs[fault.harmless()] += seeds;
  }
  for (const auto& [harmless, total] : totals) {
    fmt::print("{:<30} {:<9} {:>12} {:>9}\n", fmt::format("all {} runs", runs[harmless]),
               harmless ? "harmless" : "a fault", total.assert_close, total.loss_band);
  }
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  lockstep::serve_if_rank();
  lockstep::compare(argc > 1 ? std::stoi(argv[1]) : 1);
}
