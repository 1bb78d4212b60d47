#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "harness/core/trace/record.hpp"

namespace lockstep {

inline constexpr std::size_t kLargestHeader = 100'000'000;

/// The texts under a file's `__metadata__`.
using Metadata = std::map<std::string, std::string>;

/// The tensors whose names `wanted` accepts, in the order of their data. The file is mapped, and what the judge can
/// read as it is stays there. Throws std::runtime_error, naming the file, if any part of it is wrong.
Record read_safetensors(const std::filesystem::path& file, const std::function<bool(const std::string&)>& wanted,
                        Metadata* metadata = nullptr);

/// The same, for bytes that `owner` keeps alive.
Record parse_safetensors(std::string_view bytes, const std::shared_ptr<const void>& owner,
                         const std::function<bool(const std::string&)>& wanted, Metadata* metadata = nullptr);

/// Float16 is written as float32, and the rest as it was stored. The file appears whole or not at all.
void write_safetensors(const std::filesystem::path& file, const Record& tensors, const Metadata& metadata = {});

}  // namespace lockstep
