#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

namespace lockstep::simulated {

/// A kernel as it is queued on a device. Its tensors are twins, or else were on the CPU.
struct Launch {
  c10::OperatorHandle op;
  torch::jit::Stack arguments;
  at::Device device;

  /// Does it at once, and returns the results.
  [[nodiscard]] torch::jit::Stack run() const;
};

/// While it lives, this thread's operators go straight to their kernels, past autograd, autocast and any watch.
class BelowEverything {
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

/// Whether CUDA has this operator and the CPU does not, and `Launch::run` stands in for it.
bool is_cuda_only(const c10::OperatorHandle& op);

}  // namespace lockstep::simulated
