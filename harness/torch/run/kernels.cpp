#include <fmt/format.h>

#include "harness/torch/run/trial.hpp"

namespace lockstep {

Judgement check_kernels(Trial& trial) {
  TrainingConfig config = trial.config;
  config.audited = true;
  const std::unique_ptr<Training> candidate = trial.make_candidate(config);
  Judgement result;
  for (std::int64_t index = 0; index < trial.steps && !result.finding; ++index) {
    trial.progress(fmt::format("kernels, step {} of {}", index + 1, trial.steps));
    candidate->enter();
    candidate->step();
    result = candidate->audited();
  }
  return result;
}

}  // namespace lockstep
