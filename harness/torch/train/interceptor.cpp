#include "harness/torch/train/interceptor.hpp"

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

namespace lockstep {
namespace {

// Unused by LibTorch itself, and above the keys of functorch, autocast and autograd.
constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

thread_local const Interceptor* innermost = nullptr;

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, library) {  // NOLINT: the macro's own code
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&Interceptor::dispatch>());
}

Interceptor::Interceptor(Handler handler) : handler_(std::move(handler)), outer_(std::exchange(innermost, this)) {
  c10::impl::tls_set_dispatch_key_included(kKey, true);
}

Interceptor::~Interceptor() {
  innermost = outer_;
  c10::impl::tls_set_dispatch_key_included(kKey, outer_ != nullptr);
}

void Interceptor::dispatch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Interceptor* self = innermost;  // null on a thread of autograd's, which inherits only the key
  innermost = self != nullptr ? self->outer_ : nullptr;
  const auto restore = c10::make_scope_exit([self] { innermost = self; });
  const c10::impl::ExcludeDispatchKeyGuard below(innermost == nullptr ? c10::DispatchKeySet(kKey)
                                                                      : c10::DispatchKeySet());
  if (self != nullptr) {
    self->handler_(op, *stack);
  } else {
    op.callBoxed(stack);
  }
}

}  // namespace lockstep
