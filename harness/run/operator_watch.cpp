#include "harness/run/operator_watch.hpp"

#include <torch/library.h>

namespace lockstep {
namespace {

// Unused by LibTorch itself, and above autocast and autograd.
constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

const OperatorWatch::Handler* active = nullptr;

void intercept(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(kKey);
  if (active != nullptr) {
    (*active)(op, *stack);
  } else {
    op.callBoxed(stack);
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {  // NOLINT: the macro's own code
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
}

OperatorWatch::OperatorWatch(Handler handler) : handler_(std::move(handler)), watching_(kKey) { active = &handler_; }

OperatorWatch::~OperatorWatch() { active = nullptr; }

void for_each_tensor(c10::ArrayRef<c10::IValue> values, const std::function<void(const at::Tensor&)>& visit) {
  for (const c10::IValue& value : values) {
    if (value.isList()) for_each_tensor(value.toListRef(), visit);
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  }
}

}  // namespace lockstep
