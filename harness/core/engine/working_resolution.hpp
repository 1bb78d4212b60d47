#pragma once

#include "harness/core/report/result.hpp"

namespace lockstep {

/// How sharply the checks in the working format judged each gradient and layer: each tensor gets its finest figure.
WorkingResolution working_resolution_of(const std::vector<Judgement>& checks, const Formats& formats);

/// As if those steps had been judged along with the first.
void add_later_resolution(const WorkingResolution& later, WorkingResolution& working);

}  // namespace lockstep
