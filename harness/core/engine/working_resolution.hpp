#pragma once

#include "harness/core/report/result.hpp"

namespace lockstep {

/// How sharply the checks in the working format judged each gradient and layer: each tensor gets its finest figure.
WorkingResolution working_resolution_of(const std::vector<Judgement>& checks, const Formats& formats);

}  // namespace lockstep
