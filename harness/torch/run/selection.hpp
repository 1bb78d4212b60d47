#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "harness/torch/run/case.hpp"

namespace lockstep {

enum class References : std::uint8_t { Refused, Allowed };

/// The cases that names, bare scenario names and globs select; with no patterns, all that fit. A case that is named
/// in full is kept even if it does not fit, and is then skipped with its reason. Throws UsageError.
std::vector<Case> select_cases(const std::vector<std::string>& patterns, const Options& options, References references);

/// Each fault and harmless change that the patterns select, on the case that shows it.
std::vector<Case> select_faults(const std::vector<std::string>& patterns, const Options& options);

Listing list_everything(const Options& options);

}  // namespace lockstep
