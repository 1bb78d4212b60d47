#include "modes/batching.hpp"

#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>

namespace lockstep {

namespace functorch = at::functorch;

Batching::Batching(std::int64_t size)
    : size_(size),
      level_(functorch::initAndPushDynamicLayer(functorch::TransformType::Vmap, size,
                                                functorch::RandomnessType::Different)),
      interceptor_([this](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
        for (std::size_t i = stack.size() - op.schema().arguments().size(); i < stack.size(); ++i)
          substitute_in(stack[i]);
        if (!batch_dense_layer(op, stack)) op.callBoxed(stack);
      }) {}

Batching::~Batching() { functorch::popDynamicLayerAndDeleteMetadata(); }

at::Tensor Batching::batched(const at::Tensor& stack) const { return functorch::addBatchDim(stack, 0, level_); }

at::Tensor Batching::stacked(const at::Tensor& result) const {
  if (const auto* impl = functorch::maybeGetBatchedImpl(result))
    return impl->bdim() == 0 ? impl->value() : impl->value().movedim(impl->bdim(), 0);
  std::vector<std::int64_t> shape = result.sizes().vec();
  shape.insert(shape.begin(), size_);
  return result.expand(shape);
}

std::optional<std::pair<at::Tensor, std::int64_t>> Batching::behind(const at::Tensor& tensor) {
  const auto* impl = functorch::maybeGetBatchedImpl(tensor);
  return impl != nullptr ? std::optional(std::pair{impl->value(), impl->bdim()}) : std::nullopt;
}

void Batching::substitute(const at::Tensor& original, const at::Tensor& stack) {
  substitutes_[original.unsafeGetTensorImpl()] = batched(stack);
}

/// vmap's own rule for addmm takes a dozen operators, and as many again backward. For a small layer they are the cost.
bool Batching::batch_dense_layer(const c10::OperatorHandle& op, torch::jit::Stack& stack) const {
  static const c10::OperatorHandle addmm = c10::Dispatcher::singleton().findSchemaOrThrow("aten::addmm", "");
  if (op != addmm) return false;
  const c10::ArrayRef<c10::IValue> given = torch::jit::last(stack, 5);  // bias, input, weight, beta, alpha
  if (given[0].toTensor().dim() != 1 || !functorch::isBatchedTensor(given[2].toTensor())) return false;
  const c10::impl::ExcludeDispatchKeyGuard outside(c10::DispatchKeySet(
      {c10::DispatchKey::FuncTorchDynamicLayerFrontMode, c10::DispatchKey::FuncTorchDynamicLayerBackMode}));
  const at::Tensor result = at::baddbmm(stacked(given[0].toTensor()).unsqueeze(1), stacked(given[1].toTensor()),
                                        stacked(given[2].toTensor()), given[3].toScalar(), given[4].toScalar());
  torch::jit::drop(stack, given.size());
  torch::jit::push(stack, batched(result));
  return true;
}

void Batching::substitute_in(c10::IValue& argument) const {
  if (argument.isTensor()) {
    const auto found = substitutes_.find(argument.toTensor().unsafeGetTensorImpl());
    if (found != substitutes_.end()) argument = found->second;
  } else if (argument.isList()) {
    const c10::impl::GenericList list = argument.toList().copy();
    for (std::size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      substitute_in(item);
      list.set(i, std::move(item));
    }
    argument = list;
  }
}

}  // namespace lockstep
