#pragma once

#include <lockstep/noise.hpp>
#include <nlohmann/json.hpp>

namespace lockstep {

/// What the processes of one job tell each other. They all run the same program, so the encoding has no version.
struct Message {
  nlohmann::json fields = nlohmann::json::object();
  Tensors tensors;

  /// As a tensor of bytes.
  [[nodiscard]] at::Tensor encoded() const;
  /// The tensors are on the CPU, and share the memory of `bytes`.
  static Message decoded(const at::Tensor& bytes);
};

}  // namespace lockstep
