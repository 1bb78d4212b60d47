#pragma once

#include <functional>

#include "harness/train/job.hpp"

namespace lockstep {

/// The seconds from an idle device until it has finished all that `work` queued on it.
double seconds_of(const Job& job, const std::function<void()>& work);

}  // namespace lockstep
