#pragma once

#include <torch/csrc/autograd/custom_function.h>

namespace lockstep {

/// Any one value that a custom autograd function keeps for its backward pass.
template <class Value>
class SavedCapsule : public torch::CustomClassHolder {
 public:
  explicit SavedCapsule(Value value) : value_(std::move(value)) {}

  static void leave(torch::autograd::AutogradContext* node, Value value) {
    node->saved_data["capsule"] = c10::IValue::make_capsule(c10::make_intrusive<SavedCapsule>(std::move(value)));
  }
  static const Value& of(torch::autograd::AutogradContext* node) {
    return c10::static_intrusive_pointer_cast<SavedCapsule>(node->saved_data["capsule"].toCapsule())->value_;
  }

 private:
  Value value_;
};

}  // namespace lockstep
