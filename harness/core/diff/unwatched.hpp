#pragma once

#include <nlohmann/json.hpp>

#include "harness/core/report/result.hpp"
#include "harness/core/trace/header.hpp"

namespace lockstep {

/// What the recorder wrote of one timed run of each side.
struct TimedPair {
  nlohmann::json reference;
  nlohmann::json candidate;
};

/// The speed is that of the training that was judged only if the timed runs stay finite, go as far, and come to the
/// weights of the `watched` candidate. `again` gives another timed run of the candidate.
void judge_unwatched(const std::vector<TimedPair>& pairs, const Header& watched,
                     const std::function<nlohmann::json()>& again, CaseResult& result);

}  // namespace lockstep
