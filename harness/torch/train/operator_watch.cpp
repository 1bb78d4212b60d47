#include "harness/torch/train/operator_watch.hpp"

#include <torch/library.h>

#include <atomic>

namespace lockstep {
namespace {

using c10::DispatchKey;

// Unused by LibTorch itself, and above autocast and autograd.
constexpr DispatchKey kWatchKey = DispatchKey::TESTING_ONLY_GenericMode;

std::atomic<const OperatorWatch*> active = nullptr;

/// Whether something on the way down will make other calls in this one's place.
bool is_rewritten(const c10::OperatorHandle& op, c10::DispatchKeySet keys, const torch::jit::Stack& stack) {
  if (keys.has(DispatchKey::AutocastCPU) || keys.has(DispatchKey::AutocastCUDA) ||
      keys.has(DispatchKey::TESTING_ONLY_GenericWrapper)) {
    return true;
  }
  bool batched = false;
  for_each_tensor(torch::jit::last(stack, op.schema().arguments().size()), [&](const at::Tensor& tensor) {
    batched = batched || tensor.key_set().has(DispatchKey::FuncTorchBatched);
  });
  return batched || (op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
                     !op.hasKernelForDispatchKey(keys.has(DispatchKey::CUDA) ? DispatchKey::CUDA : DispatchKey::CPU));
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {  // NOLINT: the macro's own code
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&OperatorWatch::dispatch>());
}

OperatorWatch::OperatorWatch(Handler handler, Depth depth)
    : handler_(std::move(handler)), depth_(depth), watching_(kWatchKey) {
  active = this;
}

OperatorWatch::~OperatorWatch() { active = nullptr; }

void OperatorWatch::unseen(const std::function<void()>& work) {
  const c10::impl::ExcludeDispatchKeyGuard below(kWatchKey);
  work();
}

void OperatorWatch::dispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const OperatorWatch* watch = active;
  if (watch != nullptr && watch->depth_ == Depth::Kernels && is_rewritten(op, keys, *stack)) {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kWatchKey), stack);
    return;
  }
  const c10::impl::ExcludeDispatchKeyGuard below(kWatchKey);
  if (watch != nullptr) {
    watch->handler_(op, *stack);
  } else {
    op.callBoxed(stack);
  }
}

void for_each_tensor(c10::ArrayRef<c10::IValue> values, const std::function<void(const at::Tensor&)>& visit) {
  for (const c10::IValue& value : values) {
    if (value.isList()) for_each_tensor(value.toListRef(), visit);
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  }
}

}  // namespace lockstep
