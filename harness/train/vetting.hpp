#pragma once

#include "harness/train/job.hpp"

namespace lockstep {

/// Tries the scenario alone on a few samples, on the job's device. A mistake in it would otherwise show as a divergence
/// of the mode, or not at all, since both sides share it. Throws std::runtime_error, with the mistake and what to do.
void vet_scenario(const Job& job);

/// Whether a trainable parameter takes no part in the loss of a few samples.
bool has_unused_parameters(const Job& job);

}  // namespace lockstep
