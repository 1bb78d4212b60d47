#include "harness/torch/run/free_runs.hpp"

#include <fmt/format.h>

#include "harness/core/judge/margins.hpp"
#include "harness/torch/data/hash.hpp"
#include "harness/torch/train/jitter.hpp"
#include "harness/torch/train/registry.hpp"

namespace lockstep {

Learning check_learning(const TrainingConfig& given, const MakeCandidate& make_candidate, const FreeRuns& plan,
                        const Progress& progress) {
  const Determinism determinism;
  std::vector<Curves> runs;
  for (std::int64_t run = 0; run < plan.seeds; ++run) {
    TrainingConfig config = given;
    config.seed = (config.seed % (std::numeric_limits<std::int64_t>::max() - plan.seeds)) + run;
    const auto curve = [&](Training& trainer, const char* side) {
      std::vector<double> losses;
      while (std::ssize(losses) < plan.steps) {
        progress(fmt::format("learning, seed {} of {}, {}, step {}", run + 1, plan.seeds, side, losses.size() + 1));
        trainer.enter();
        losses.push_back(trainer.step()["loss"].item<double>());
      }
      return losses;
    };
    Curves curves{.seed = config.seed, .candidate = curve(*make_candidate(config), "the mode")};

    // Whatever the mode declares, the question is whether it learns as plain training does.
    config.contract = {};
    curves.reference = curve(*registry().reference(config), "the reference");
    const std::unique_ptr<ReferenceTraining> control = registry().reference(config);
    Jitter jitter(stream_key(config.seed, Purpose::Jitter, 0), tolerance::jitter(config.storage));
    for (const auto& [name, parameter] : control->enter().under("param/")) jitter.apply(parameter);
    curves.control = curve(*control, "the control");
    runs.push_back(std::move(curves));
  }
  return judge_learning(std::move(runs));
}

}  // namespace lockstep
