#include "modes/batching.hpp"

#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <torch/library.h>

namespace lockstep {
namespace {

namespace functorch = at::functorch;

// Unused by LibTorch itself, and above functorch's keys.
constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

thread_local const Batching::Substitutes* active = nullptr;

void substitute_in(c10::IValue& value) {
  if (value.isTensor()) {
    const auto found = active->find(value.toTensor().unsafeGetTensorImpl());
    if (found != active->end()) value = found->second;
  } else if (value.isList()) {
    const c10::impl::GenericList list = value.toList().copy();
    for (std::size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      substitute_in(item);
      list.set(i, std::move(item));
    }
    value = list;
  }
}

void substitute_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (std::size_t i = stack->size() - op.schema().arguments().size(); i < stack->size(); ++i) {
    substitute_in((*stack)[i]);
  }
  const c10::impl::ExcludeDispatchKeyGuard below(kKey);
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, library) {  // NOLINT: the macro's own code
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&substitute_and_call>());
}

Batching::Batching(std::int64_t size)
    : size_(size),
      level_(functorch::initAndPushDynamicLayer(functorch::TransformType::Vmap, size,
                                                functorch::RandomnessType::Different)) {
  active = &substitutes_;
  c10::impl::tls_set_dispatch_key_included(kKey, true);
}

Batching::~Batching() {
  c10::impl::tls_set_dispatch_key_included(kKey, false);
  active = nullptr;
  functorch::popDynamicLayerAndDeleteMetadata();
}

at::Tensor Batching::batched(const at::Tensor& stack) const { return functorch::addBatchDim(stack, 0, level_); }

at::Tensor Batching::stacked(const at::Tensor& result) const {
  if (const auto* impl = functorch::maybeGetBatchedImpl(result)) return impl->value().movedim(impl->bdim(), 0);
  std::vector<std::int64_t> shape = result.sizes().vec();
  shape.insert(shape.begin(), size_);
  return result.expand(shape);
}

void Batching::substitute(const at::Tensor& original, const at::Tensor& stack) {
  substitutes_[original.unsafeGetTensorImpl()] = batched(stack);
}

}  // namespace lockstep
