#pragma once

// Two builds cannot share a process, so each keeps a warm trainer in one of its own, and they take turns.

#include <string>
#include <vector>

#include "harness/core/report/result.hpp"
#include "harness/torch/run/case.hpp"

namespace lockstep {

/// Times one repetition of the case for each line on standard input.
void serve_turns(const Case& chosen);

/// Fills in the speeds. Each side is a `record` command that ends in its folder.
void time_in_turns(const std::vector<std::string>& from, const std::vector<std::string>& to, Upgrade& upgrade);

}  // namespace lockstep
