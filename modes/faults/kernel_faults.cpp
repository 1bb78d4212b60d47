// A hand-vectorised kernel with a defect. It is a real operator, so that its failure can be replayed alone.

#include <torch/library.h>

#include "modes/faults/needs.hpp"

namespace lockstep {
namespace {

/// Three vectors of eight, unrolled, so that even a power of two leaves a tail.
constexpr std::int64_t kLanes = 24;

/// In float32, the elements after the last full vector stay as they were.
void vector_add(const at::Tensor& target, const at::Tensor& step) {
  const std::int64_t count = target.numel();
  const std::int64_t done = target.scalar_type() == at::kFloat ? count - (count % kLanes) : count;
  const at::Tensor reached = at::arange(count, target.options().dtype(at::kLong)).view(target.sizes()) < done;
  target.add_(step * reached);
}

/// The optimizer works out each step, and the kernel applies it.
void apply_updates_by_kernel(Loop& loop) {
  loop.update.wrap([&loop](const auto& update) {
    static const auto kernel = c10::Dispatcher::singleton().findSchemaOrThrow("lockstep_faults::vector_add_", "");
    const Tensors before = copy_of(loop.parameters);
    update();
    for (const auto& [name, parameter] : loop.parameters) {
      torch::jit::Stack arguments{parameter.detach(), parameter - before[name]};
      parameter.copy_(before[name]);
      kernel.callBoxed(arguments);
    }
  });
}

const bool kHasKernelFaults = add_faults({
    {.name = "kernel-drops-tail",
     .summary = "a float32 kernel ignores the elements after its last full vector (after pytorch/pytorch#191763)",
     .shown_on = "vgg16/fused-optimizer",
     .causes = {Cause::KernelError},
     .needs = needs::both(needs::any_mode(),
                          needs::that([](const TrainingConfig& config) { return config.storage == Precision::Float32; },
                                      "float32 weights")),
     .inject = apply_updates_by_kernel},
});

}  // namespace

TORCH_LIBRARY(lockstep_faults, library) {  // NOLINT: the macro's own code
  library.def("vector_add_(Tensor(a!) self, Tensor step) -> ()");
  library.impl("vector_add_", c10::DispatchKey::CompositeExplicitAutograd, vector_add);
}

}  // namespace lockstep
