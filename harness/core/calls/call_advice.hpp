#pragma once

#include "harness/core/calls/caller.hpp"

namespace lockstep {

/// Where to look, given the input on which a call first diverges. A finding without a layer comes with a training's
/// advice, unless `keeps_its_own`.
void advise(Finding& finding, const CallInput& input, Precision format, bool keeps_its_own);

}  // namespace lockstep
