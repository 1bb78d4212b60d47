#pragma once

#include <cstdint>
#include <filesystem>
#include <lockstep/noise.hpp>

namespace lockstep {

inline constexpr std::int64_t kImageSide = 32;
inline constexpr std::int64_t kClasses = 10;
inline constexpr std::int64_t kMostImages = 1'000'000;

/// Reads the training set in a folder of CIFAR-10 binary, SVHN or IDX files. Smaller images are centred on
/// black, and grey ones fill all three channels. Throws std::runtime_error, naming the file and what is wrong.
Images read_images(const std::filesystem::path& folder);

}  // namespace lockstep
