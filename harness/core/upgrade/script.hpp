#pragma once

#include "harness/core/diff/diff.hpp"
#include "harness/core/upgrade/installation.hpp"

namespace lockstep {

/// Holds a Python script under the new interpreter to itself under the old one. `script` is its file and its arguments.
CaseResult check_upgrade(const std::vector<std::string>& script, const Installation& from, const Installation& to,
                         const DiffOptions& options);

}  // namespace lockstep
