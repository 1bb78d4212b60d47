#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <filesystem>
#include <string>
#include <vector>

namespace lockstep {

/// One call of an operator, with copies of its arguments as they were before it.
struct Call {
  c10::OperatorHandle op;
  std::vector<c10::IValue> arguments;

  /// Throws std::runtime_error if the file is none that `save` wrote, or names an operator that is not linked in.
  static Call load(const std::filesystem::path& file);
  /// Writes a new file in the folder for temporary files, and returns its name. Python's torch.load reads it.
  [[nodiscard]] std::filesystem::path save() const;
};

/// With its overload, as in aten::add.Tensor.
std::string name_of(const c10::OperatorHandle& op);

/// The operator with the types and shapes of its tensors, as in aten::mm(float32[3, 4], float32[4, 2]).
std::string signature_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

/// The value with `change` applied to each tensor in it.
c10::IValue with_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change);

/// The values, with tensors of their own.
std::vector<c10::IValue> copies_of(c10::ArrayRef<c10::IValue> values);

}  // namespace lockstep
