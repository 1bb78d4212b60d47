// What a comparison skipped, excused, dropped or judged only past the limit. docs/reports.md describes each kind.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

enum class Omission : std::uint8_t {
  // These could hide a bug.
  Rerun,
  Difference,
  Coarse,
  Updates,
  Average,
  Training,
  Timing,
  Steps,
  Arguments,
  Parameters,
  Generator,
  // What these leave out, another check covers, or it cannot reach the weights.
  Check,
  Overflow,
  Cancels,
  Flips,
  Unused,
  Cuts,
  Tensors,
  Noisy,
  Rounded,
  Fp8,
  Attention,
  Kernels,
  Tolerance,
  Inputs,
  InitialState,
};

/// In the order of Omission.
inline constexpr std::array<std::string_view, 26> kOmissions{
    "rerun",      "difference", "coarse", "updates",   "average", "training",  "timing", "steps",        "arguments",
    "parameters", "generator",  "check",  "overflow",  "cancels", "flips",     "unused", "cuts",         "tensors",
    "noisy",      "rounded",    "fp8",    "attention", "kernels", "tolerance", "inputs", "initial-state"};

constexpr std::string_view name_of(Omission kind) { return kOmissions.at(static_cast<std::size_t>(kind)); }

constexpr std::optional<Omission> find_omission(std::string_view name) {
  const auto place = static_cast<std::size_t>(std::ranges::find(kOmissions, name) - kOmissions.begin());
  return place < kOmissions.size() ? std::optional(static_cast<Omission>(place)) : std::nullopt;
}

constexpr bool could_hide_a_bug(Omission kind) { return kind <= Omission::Generator; }

struct Unjudged {
  Omission kind;
  std::string what;  ///< a key, a layer, a step or a check
  std::string why;   ///< reads on from "WHAT: ", and fits all entries that share it

  bool operator==(const Unjudged&) const = default;
};

}  // namespace lockstep
