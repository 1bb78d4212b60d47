#pragma once

#include "harness/core/report/result.hpp"
#include "harness/torch/run/case.hpp"
#include "harness/torch/run/trial.hpp"
#include "harness/torch/train/errors.hpp"

namespace lockstep {

/// Runs every check, and gives their joint verdict. An exception from the training becomes the verdict `error`.
CaseResult run_checks(Trial trial, bool strict);

/// The same, for a case.
CaseResult check_case(const Case& chosen, const Progress& progress);

/// Whether a fault was caught at its step with one of its causes, or a harmless change passed.
Expectation expectation_of(const Fault& fault, const CaseResult& result);

}  // namespace lockstep
