#pragma once

#include "harness/torch/data/image_files.hpp"

namespace lockstep {

/// Reads one of SVHN's files of cropped digits. Throws std::runtime_error, also if this build has no libmatio.
Images read_svhn(const std::filesystem::path& path);

}  // namespace lockstep
