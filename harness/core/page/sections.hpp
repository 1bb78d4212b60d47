// The parts of the page. Each is empty if it has nothing to show.
#pragma once

#include "harness/core/page/contents.hpp"
#include "harness/core/report/markup.hpp"

namespace lockstep {

Markup verdict_matrix(const Contents& contents);
/// A card for each case that did not pass, with the heat map of a divergence.
/// Of traces, scripts and saved calls, which have no scenario.
Markup other_verdicts(const Contents& contents);
Markup findings(const Contents& contents);
Markup loss_curves(const Contents& contents);
Markup speed_table(const Contents& contents);
Markup history_charts(const Contents& contents);

}  // namespace lockstep
