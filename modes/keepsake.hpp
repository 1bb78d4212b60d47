#pragma once

#include <torch/csrc/autograd/custom_function.h>

namespace lockstep {

/// Any one value that a custom autograd function keeps for its backward pass.
template <class Value>
class Keepsake : public torch::CustomClassHolder {
 public:
  explicit Keepsake(Value value) : value_(std::move(value)) {}

  static void leave(torch::autograd::AutogradContext* node, Value value) {
    node->saved_data["keepsake"] = c10::IValue::make_capsule(c10::make_intrusive<Keepsake>(std::move(value)));
  }
  static const Value& of(torch::autograd::AutogradContext* node) {
    return c10::static_intrusive_pointer_cast<Keepsake>(node->saved_data["keepsake"].toCapsule())->value_;
  }

 private:
  Value value_;
};

}  // namespace lockstep
