#pragma once

#include <filesystem>

namespace lockstep {

/// Writes the Python recorder into a folder, beside the sitecustomize.py that starts it.
void unpack_recorder(const std::filesystem::path& folder);

}  // namespace lockstep
