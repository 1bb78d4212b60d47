// The two questions that a commit can be asked: does its training diverge from the good one's, and is it slower?
#pragma once

#include "harness/core/bisect/search.hpp"
#include "harness/core/diff/diff.hpp"

namespace lockstep {

struct Trial {
  Mark mark = Mark::PassedOver;
  std::string outcome;  ///< in a few words
  CaseResult result;
};

Trial try_training(const Side& good, const Side& commit, const DiffOptions& options);

/// The first commit that proves slower sets the bar for the others, at half of its slowdown.
class SpeedTrials {
 public:
  explicit SpeedTrials(DiffOptions options) : options_(std::move(options)) {}

  Trial operator()(const Side& good, const Side& commit);

 private:
  DiffOptions options_;
  std::optional<double> bar_;  ///< the speed-up under which a commit is bad
};

}  // namespace lockstep
