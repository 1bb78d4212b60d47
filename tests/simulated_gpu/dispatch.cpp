// One kernel for every operator: it refuses what CUDA refuses, and launches the rest on the twins of its tensors.

#include <ATen/ATen.h>
#include <torch/library.h>

#include <set>

#include "harness/torch/audit/call.hpp"
#include "harness/torch/train/operator_watch.hpp"
#include "tests/simulated_gpu/devices.hpp"
#include "tests/simulated_gpu/graph.hpp"
#include "tests/simulated_gpu/memory.hpp"

namespace lockstep::simulated {
namespace {

using c10::DispatchKey;

bool is_written(const c10::Argument& formal) {
  return formal.alias_info() != nullptr && formal.alias_info()->isWrite();
}

bool is_generator(const c10::Argument& formal) { return formal.name() == "generator"; }

bool is_copy(const c10::OperatorHandle& op) {
  return op.schema().name() == "aten::copy_" || op.schema().name() == "aten::_to_copy";
}

/// One call on a device.
class DeviceCall {
 public:
  DeviceCall(const c10::OperatorHandle& op, torch::jit::Stack arguments) : op_(op), given_(std::move(arguments)) {
    for_each_tensor(given_, [&](const at::Tensor& tensor) {
      if (tensor.is_cuda() && !source_) source_ = tensor.device();
    });
    const auto asked = std::ranges::find_if(given_, &c10::IValue::isDevice);
    target_ = asked != given_.end() ? asked->toDevice() : source_.value_or(resolved());
    if (target_.is_cuda()) target_ = resolved(target_);
  }

  torch::jit::Stack run() {
    if (source_) check_placement();
    if (waits_for_the_host()) {
      refuse_while_capturing(op_.schema().name());
      ++waits();
    }
    torch::jit::Stack results = submit(launch());
    for (const auto& [tensor, twin] : twins_) catch_up(tensor, twin);
    for (std::size_t i = 0; i < results.size(); ++i) {
      const bool written = is_written(op_.schema().returns()[i]);
      results[i] = with_tensors(results[i], [&](const at::Tensor& result) { return on_device(result, written); });
    }
    return results;
  }

 private:
  /// Besides copies, CUDA lets only indices and single numbers come from the CPU.
  void check_placement() const {
    if (is_copy(op_)) return;
    for (std::size_t i = 0; i < given_.size(); ++i) {
      const c10::Argument& formal = op_.schema().arguments()[i];
      const bool indices = formal.name() == "indices" && given_[i].isList();
      for_each_tensor(given_[i], [&](const at::Tensor& tensor) {
        const bool number = tensor.dim() == 0 && !given_[i].isList() && !is_written(formal);
        TORCH_CHECK(tensor.device() == *source_ || (tensor.is_cpu() && (number || indices)),
                    "Expected all tensors to be on the same device, but ", op_.schema().name(), " got ", *source_,
                    " and ", tensor.device());
      });
    }
  }

  [[nodiscard]] bool waits_for_the_host() const {
    bool crosses = target_.is_cpu();
    bool masks = false;
    for_each_tensor(given_, [&](const at::Tensor& tensor) {
      crosses = crosses || (tensor.is_cpu() && (tensor.dim() > 0 || is_copy(op_)));
      masks = masks || tensor.scalar_type() == at::kBool;
    });
    // Indexing has a shape that depends on the data only if it is by a mask.
    return crosses || op_.hasTag(at::Tag::data_dependent_output) ||
           (op_.hasTag(at::Tag::dynamic_output_shape) && (masks || op_.schema().name() != "aten::index"));
  }

  Launch launch() {
    Launch made{.op = op_, .device = source_.value_or(target_)};
    for (const c10::Argument& formal : op_.schema().arguments()) {
      c10::IValue value = given_[made.arguments.size()];
      if (value.isDevice()) value = at::Device(at::kCPU);
      if (is_generator(formal)) value = host_generator(value.toOptional<at::Generator>(), made.device);
      made.arguments.push_back(with_tensors(value, [&](const at::Tensor& tensor) {
        if (tensor.is_cuda()) return twin(tensor);
        // A single number is passed by value, so a graph freezes it.
        const BelowEverything plain;
        return tensor.dim() == 0 && !is_written(formal) ? copies_of({tensor}).front().toTensor() : tensor;
      }));
    }
    return made;
  }

  /// A tensor that is passed twice has one twin, as the kernels' checks for overlap expect.
  at::Tensor twin(const at::Tensor& tensor) {
    for (const auto& [known, its_twin] : twins_) {
      if (known.is_same(tensor)) return its_twin;
    }
    return twins_.emplace_back(tensor, twin_of(tensor)).second;
  }

  [[nodiscard]] at::Tensor on_device(const at::Tensor& result, bool written) const {
    for (const auto& [tensor, twin] : twins_) {
      if (written ? result.is_same(twin) : result.is_alias_of(twin))
        return written ? tensor : view_like(result, tensor);
    }
    return written || target_.is_cpu() ? result : adopted(result, target_);
  }

  c10::OperatorHandle op_;
  torch::jit::Stack given_;
  std::optional<at::Device> source_;  ///< of its tensors
  at::Device target_ = at::kCPU;      ///< of its results
  std::vector<std::pair<at::Tensor, at::Tensor>> twins_;
};

void call_on_device(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (c10::IValue& result : DeviceCall(op, torch::jit::pop(*stack, op.schema().arguments().size())).run())
    stack->push_back(std::move(result));
}

/// The others are made of these, on CUDA too.
bool needs_kernel(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (!schema.name().starts_with("aten::") || schema.name() == "aten::_efficientzerotensor") return false;
  if (is_cuda_only(op)) return true;
  if (op.hasKernelForDispatchKey(DispatchKey::CPU)) return true;
  if (!op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) &&
      !op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional)) {
    return false;
  }
  const bool views = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !is_written(result);
  });
  // A list may span devices; a factory need not take its model's; and a draw must reach a kernel with a generator.
  return !views && !schema.name().starts_with("aten::_foreach_") && !schema.name().starts_with("aten::new_") &&
         !schema.name().ends_with("_like") && !op.hasTag(at::Tag::nondeterministic_seeded);
}

const torch::Library* const kKernels = [] {
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (op && needs_kernel(*op))
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&call_on_device>());
  }
  return library;
}();

}  // namespace
}  // namespace lockstep::simulated
