// Brings two traces' records into a form in which they can be compared key by key.
#pragma once

#include "harness/core/rules/step_statistics.hpp"
#include "harness/core/trace/header.hpp"

namespace lockstep {

/// Keeps the keys that both writers looked for, with equal rates counted once.
Sides shared_by(const Sides& stored, const Header& reference, const Header& candidate);
/// The same. If either header allows it, the candidate's samples are put into the reference's order too.
Sides aligned(const Sides& stored, const Header& reference, const Header& candidate);

/// Whether the key is of the EMA, and stands for one of that record's buffers.
bool averages_a_buffer(const std::string& key, const Record& record);

}  // namespace lockstep
