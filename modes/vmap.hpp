#pragma once

#include <vector>

#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// The `vmap` mode: all members of an ensemble as one model, whose tensors have a first dimension for the members.
struct Vmap {
  Tensors parameters;  ///< stacked, under one member's names
  Tensors buffers;
  Model first;  ///< that member's own tensors

  Stage<at::Tensor(const std::vector<at::Tensor>&)> stack = [](const std::vector<at::Tensor>& each) {
    return at::stack(each);
  };
  /// Makes a member's tensor a view of its row in the stack, so that training the stack trains the modules too.
  Stage<void(const at::Tensor& own, const at::Tensor& row)> write_back =
      [](const at::Tensor& own, const at::Tensor& row) { own.set_data(row); };
  /// The members are independent, so their losses add.
  Stage<at::Tensor(const at::Tensor&)> combine = [](const at::Tensor& losses) { return losses.sum(); };
};

/// Gives the optimizer the stacks in place of the members' tensors, and unstacks the records.
void stack_the_members(Loop& loop);

}  // namespace lockstep
