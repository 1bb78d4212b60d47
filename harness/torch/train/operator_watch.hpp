#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <functional>

namespace lockstep {

/// While it lives, `handler` runs in place of every operator that this thread calls, forward and backward, and of
/// those on threads that take over its ThreadLocalState. The handler calls the operator itself, through `callBoxed`;
/// what that calls in turn is not seen. One watch at a time.
class OperatorWatch {
 public:
  using Handler = std::function<void(const c10::OperatorHandle&, torch::jit::Stack&)>;
  enum class Depth : std::uint8_t {
    Calls,    ///< operators as the model calls them
    Kernels,  ///< what is left of them after autocast, vmap, interceptors and decomposition
  };

  explicit OperatorWatch(Handler handler, Depth depth = Depth::Calls);
  OperatorWatch(const OperatorWatch&) = delete;
  OperatorWatch& operator=(const OperatorWatch&) = delete;
  ~OperatorWatch();

  /// Runs `work` out of sight of any watch.
  static void unseen(const std::function<void()>& work);
  /// The dispatcher's way in.
  static void dispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

 private:
  Handler handler_;
  Depth depth_;
  c10::impl::IncludeDispatchKeyGuard watching_;
};

/// Calls `visit` on each defined tensor in the values, and in lists among them.
void for_each_tensor(c10::ArrayRef<c10::IValue> values, const std::function<void(const at::Tensor&)>& visit);

}  // namespace lockstep
