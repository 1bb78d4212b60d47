#include <fmt/format.h>

#include "harness/run/trial.hpp"

namespace lockstep {

Judgement check_kernels(Trial& trial) {
  Job job = trial.job;
  job.audited = true;
  const std::unique_ptr<Trainer> candidate = trial.make_candidate(job);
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
