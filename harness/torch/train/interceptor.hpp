#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <functional>

namespace lockstep {

/// While it lives, `handler` runs in place of each operator that this thread calls. That is how a mode changes a
/// forward pass without changing the model. What the handler calls goes to the enclosing interceptor, if there is one.
class Interceptor {
 public:
  using Handler = std::function<void(const c10::OperatorHandle&, torch::jit::Stack&)>;

  explicit Interceptor(Handler handler);
  Interceptor(const Interceptor&) = delete;
  Interceptor& operator=(const Interceptor&) = delete;
  ~Interceptor();

  /// The dispatcher's way in.
  static void dispatch(const c10::OperatorHandle& op, torch::jit::Stack* stack);

 private:
  Handler handler_;
  const Interceptor* outer_;
};

/// While it lives, this thread's operators are kept from autocast and from every interceptor.
class Unintercepted {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset |
                                            c10::DispatchKeySet(c10::DispatchKey::TESTING_ONLY_GenericWrapper)};
};

}  // namespace lockstep
