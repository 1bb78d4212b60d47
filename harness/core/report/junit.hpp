#pragma once

#include <string>

#include "harness/core/report/result.hpp"

namespace lockstep {

/// One test case for each case. A divergence is a failure; what is inconclusive is an error, like what did not run.
std::string as_junit(const Result& result);

}  // namespace lockstep
