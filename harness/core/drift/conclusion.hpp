#pragma once

#include <algorithm>

#include "harness/core/report/result.hpp"
#include "harness/core/trace/header.hpp"

namespace lockstep {

/// What two traces say of themselves.
struct Headers {
  Header reference;
  Header candidate;

  [[nodiscard]] std::int64_t steps() const { return std::min(reference.steps, candidate.steps); }
  [[nodiscard]] bool follows() const { return reference.follows || candidate.follows; }
  [[nodiscard]] bool declares(const char* what) const {
    return reference.declares.contains(what) || candidate.declares.contains(what);
  }
};

/// Adds to a judgement what was left out of it, and how to settle one that is open. `hidden` is the share of the
/// updates that rounding could hide, and `excuse` any reason why the forward passes may differ.
CaseResult result_of_traces(const Headers& pair, Judgement check, double hidden, const std::string& excuse,
                            bool strict);

}  // namespace lockstep
