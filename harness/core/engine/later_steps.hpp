#pragma once

#include "harness/core/report/result.hpp"

namespace lockstep {

/// Makes the result of a training's first steps speak for some later ones too. It keeps the worse verdict.
void add_later_steps(CaseResult later, CaseResult& result);

}  // namespace lockstep
