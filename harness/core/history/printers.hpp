#pragma once

#include "harness/core/history/trend.hpp"

namespace lockstep {

/// As 2026-12-25T03:00:00Z.
std::string iso_time(double seconds);

/// One or two sentences: how much, between which commits, what else changed with them, and any reason.
std::string describe(const Trend& trend, const Change& change);

/// `file` is the history's, for the command that accepts a slowdown.
std::string as_text(const std::vector<Trend>& trends, const std::string& file);
std::string as_json(const std::vector<Trend>& trends);

}  // namespace lockstep
