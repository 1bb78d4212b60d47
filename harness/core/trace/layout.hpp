// Where a trace keeps what. docs/traces.md describes it for users.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <filesystem>

namespace lockstep::layout {

inline constexpr const char* kHeader = "trace.json";
/// Before the keys of the state on entering a step.
inline constexpr std::string_view kEntering = "entering/";

// The fields of a file's metadata.
inline constexpr const char* kUnchanged = "unchanged";
inline constexpr const char* kAsLeader = "as_leader";
inline constexpr const char* kHeld = "held";
inline constexpr const char* kFingerprint = "fingerprint";
inline constexpr const char* kLeader = "leader";

/// Step −1 is the initial state.
inline std::filesystem::path file_of(const std::filesystem::path& folder, std::int64_t step) {
  return folder / (step < 0 ? "initial.safetensors" : fmt::format("step-{:06}.safetensors", step));
}

}  // namespace lockstep::layout
