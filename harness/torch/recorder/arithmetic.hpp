#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include "harness/core/engine/run_spec.hpp"
#include "harness/core/trace/header.hpp"

namespace lockstep {

/// Sees in which formats a user's loop computes, and makes it compute in another where a run asks for that.
class Arithmetic {
 public:
  Arithmetic(const Run& run, const Header* leader);

  /// Makes the call of an operator. In an optimizer's update nothing is lowered.
  void call(const c10::OperatorHandle& op, torch::jit::Stack& stack, bool updating);

  /// Adds what it has seen so far.
  void describe(Header& header) const;

 private:
  void call_widened(const c10::OperatorHandle& op, torch::jit::Stack& stack, bool updating) const;
  void call_lowered(const c10::OperatorHandle& op, torch::jit::Stack& stack) const;
  void note_results(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  Run run_;
  Precision lowered_to_ = Precision::Float64;
  std::set<std::string> leaders_narrow_;  ///< the operators that gave it 16 bits
  Precision coarsest_ = Precision::Float64;
  std::set<std::string> narrow_;  ///< those that gave this run 16 bits, or fewer than 64 where it asks for those
};

}  // namespace lockstep
