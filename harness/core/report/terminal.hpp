#pragma once

#include <string>

#include "harness/core/report/result.hpp"

namespace lockstep {

/// One case, printed as soon as it is known.
std::string as_text(const CaseResult& result);
/// The closing line of a run.
std::string summary_of(const Result& result);
std::string as_text(const Listing& listing);

}  // namespace lockstep
