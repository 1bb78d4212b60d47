#pragma once

#include <filesystem>
#include <memory>

#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// The same training, with its kernels held to float64: every call of the first step, and in the later steps one call
/// for each operator, shape and type. `audited` gives what it found.
std::unique_ptr<Training> under_audit(std::unique_ptr<Loop> loop);

/// Runs a call that the audit saved, and judges it alone.
Judgement replay_call(const std::filesystem::path& file);

}  // namespace lockstep
