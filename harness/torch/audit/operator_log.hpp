#pragma once

#include <memory>
#include <string>

#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// The same training. For one step it writes a file with a fingerprint of what each kernel gave.
std::unique_ptr<Training> with_operator_log(std::unique_ptr<Loop> loop, std::int64_t step, std::string file);

/// Of two logs of one step, the first kernel whose results part by more than `least` and by far more than any before
/// it, in words. Empty if there is none.
std::string first_operator_apart(const std::string& first_file, const std::string& second_file, double least);

}  // namespace lockstep
