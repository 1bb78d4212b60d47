#pragma once

#include <optional>

#include "harness/torch/audit/call.hpp"

namespace lockstep {

/// How the worst result of a call stands to its bound.
struct Accuracy {
  std::string result;  ///< which one, in words
  double error = 0;    ///< in eps of its size and sensitivity
  double bound = 1;
};

/// Whether its results follow from its arguments. Those of views, allocations and draws do not count.
bool computes(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

/// Whether it does so in a format narrower than float64.
bool rounds(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

/// Does the call again in float64, and holds to that what it returned and what it changed. `after` are its arguments
/// after it. Nothing, if it cannot be done again or has floats of eight bits.
std::optional<Accuracy> rerun(const Call& call, c10::ArrayRef<c10::IValue> after, c10::ArrayRef<c10::IValue> returned);

}  // namespace lockstep
