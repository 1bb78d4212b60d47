#include <fmt/format.h>

#include "harness/data/hash.hpp"
#include "harness/judge/tolerance.hpp"
#include "harness/run/trial.hpp"
#include "harness/train/jitter.hpp"
#include "harness/train/registry.hpp"

namespace lockstep {

Learning check_learning(const Trial& trial, const FreeRuns& plan) {
  std::vector<Curves> runs;
  for (std::int64_t run = 0; run < plan.seeds; ++run) {
    Job job = trial.job;
    job.seed = (job.seed % (std::numeric_limits<std::int64_t>::max() - plan.seeds)) + run;
    const auto curve = [&](Trainer& trainer, const char* side) {
      std::vector<double> losses;
      while (std::ssize(losses) < plan.steps) {
        trial.progress(
            fmt::format("learning, seed {} of {}, {}, step {}", run + 1, plan.seeds, side, losses.size() + 1));
        trainer.enter();
        losses.push_back(trainer.step()["loss"].item<double>());
      }
      return losses;
    };
    Curves curves{.seed = job.seed, .candidate = curve(*trial.make_candidate(job), "the mode")};

    // Whatever the mode declares, the question is whether it learns as plain training does.
    job.contract = {};
    curves.reference = curve(*registry().reference(job), "the reference");
    const std::unique_ptr<Follower> control = registry().reference(job);
    Jitter jitter(stream_key(job.seed, Purpose::Jitter, 0), tolerance::jitter(job.storage));
    for (const auto& [name, parameter] : control->enter().under("param/")) jitter.apply(parameter);
    curves.control = curve(*control, "the control");
    runs.push_back(std::move(curves));
  }
  return judge_learning(std::move(runs));
}

}  // namespace lockstep
