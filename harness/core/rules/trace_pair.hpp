#pragma once

#include <algorithm>

#include "harness/core/judge/comparison.hpp"
#include "harness/core/trace/header.hpp"
#include "harness/core/trace/record.hpp"

namespace lockstep {

/// What two traces say of themselves. One that is still being written says more with each step.
struct TracePair {
  const Header& reference;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
  const Header& candidate;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
  bool strict = false;      ///< a declared difference counts as a divergence

  [[nodiscard]] std::int64_t steps() const { return std::min(reference.steps, candidate.steps); }
  [[nodiscard]] bool follows() const { return reference.follows || candidate.follows; }
  [[nodiscard]] bool declares(const char* what) const {
    return reference.declares.contains(what) || candidate.declares.contains(what);
  }
  [[nodiscard]] bool one_has_fp8() const {
    return reference.declares.contains(declared::kFp8) != candidate.declares.contains(declared::kFp8);
  }

  /// Given a step of each, as it is stored. Empty if the forward passes must agree.
  [[nodiscard]] std::string why_forward_may_differ(const Record& of_reference, const Record& of_candidate) const;
  /// The same of a single layer.
  [[nodiscard]] std::string why_a_layer_may_differ(const Record& of_reference, const Record& of_candidate) const;
  /// Replicas that drift apart on both sides get a warning, and no verdict.
  void excuse_shared_drift(const Record& of_reference, const Record& of_candidate, Comparisons& rows) const;
  /// What to record next, when a comparison in this format is inconclusive.
  [[nodiscard]] std::string how_to_settle(Precision precision) const;
};

/// The digests of a step's dropout masks.
Record draws_of(const Record& record);

}  // namespace lockstep
