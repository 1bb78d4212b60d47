#pragma once

#include <string>
#include <string_view>

#include "harness/core/judge/cause.hpp"
#include "harness/core/judge/comparison.hpp"

namespace lockstep {

inline constexpr std::string_view kMeanOfMeans =
    "A mean of the means of unequal micro-batches or shards is not the mean of the batch.";

/// What is known of the set-up, so that the advice fits it.
struct Surroundings {
  bool one_replica = false;
  bool autocast = false;
};

/// Where to look, given the rows of the step that diverged. Without more to go on, it is the cause's usual advice.
std::string advice_for(Cause cause, const Comparisons& rows, Surroundings surroundings);

}  // namespace lockstep
