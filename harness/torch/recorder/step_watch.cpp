#include "harness/torch/recorder/step_watch.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/graph_task.h>

#include "harness/core/trace/cut.hpp"

namespace lockstep {

StepWatch::StepWatch(const Model& model, const Run& run, Arithmetic& arithmetic, std::optional<LedStep> led)
    : led_(std::move(led)),
      draws_(model.parameters.begin()->second.device(),
             led_ ? std::optional(led_->aside.under("drawn/")) : std::nullopt) {
  if (run.cuts) cuts_ = led_ ? following_cuts(led_->record, run.variation.reach) : leading_cuts();
  if (run.cuts && !led_) watch_partial_sums(model.parameters);
  interceptors_.push_back(
      std::make_shared<Interceptor>([this, &arithmetic](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
        arithmetic.call(op, stack, updating);
      }));
  if (cuts_) interceptors_.push_back(finder_.watch_from_now(model, cuts_));
  interceptors_.push_back(std::make_shared<Interceptor>(std::bind_front(&StepWatch::call, this)));
}

StepWatch::~StepWatch() { stop(); }

void StepWatch::stop() {
  while (!interceptors_.empty()) interceptors_.pop_back();
  for (const auto& [parameter, hook] : std::exchange(hooks_, {})) parameter.remove_hook(hook);
}

void StepWatch::call(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (may_draw(op)) return draws_.call(op, stack);
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, op.schema().arguments().size());
  const auto tensor_at = [&](std::size_t place) {
    return place < arguments.size() && arguments[place].isTensor() ? arguments[place].toTensor() : at::Tensor();
  };
  const at::Tensor first = tensor_at(0);
  const at::Tensor second = tensor_at(1);
  op.callBoxed(stack);
  if (!first.defined() || torch::autograd::get_current_graph_task_id() != -1) return;
  clipping_.note(op, first, second, stack);
  // LibTorch has no hook on `backward`, which begins by making a gradient of one for its scalar.
  const Unintercepted unseen;
  if (op.schema().name() == "aten::ones_like" && first.numel() == 1 && first.grad_fn() != nullptr)
    loss_ = loss_.value_or(0) + first.item<double>();
}

/// Each backward pass's share of a gradient is rounded before the others can cancel it.
void StepWatch::watch_partial_sums(const Tensors& parameters) {
  for (const auto& [name, parameter] : parameters) {
    if (!parameter.requires_grad()) continue;
    hooks_.emplace_back(parameter, parameter.register_hook(
                                       [this, name = name + std::string(cut::kPartial)](const at::Tensor& gradient) {
                                         if (!gradient.defined() || gradient.is_sparse()) return;
                                         const Unintercepted unseen;
                                         const std::scoped_lock lock(partial_sums_lock_);
                                         own_.record.set(cut::key_of(name, std::to_string(own_.record.size())),
                                                         gradient.detach().to(at::kFloat).norm().cpu());
                                       }));
  }
}

void StepWatch::exchange_gradients(const Tensors& parameters) {
  const Unintercepted unseen;
  for (const auto& [name, gradient] : gradients_of(parameters)) {
    const std::string key = "grad/" + name;
    clipping_.add(name, gradient);
    const int earlier = updates_[name]++;
    if (earlier > 0) own_.aside.set(fmt::format("{}/{}", earlier - 1, key), own_.record[key]);
    own_.record.set(key, gradient.detach().to_dense().to(at::kCPU, gradient.scalar_type(), false, /*copy=*/true));
    if (!led_) continue;
    const at::Tensor* given = led_->aside.find(fmt::format("{}/{}", earlier, key));
    if (given == nullptr) given = led_->record.find(key);
    if (given == nullptr || given->sizes() != gradient.sizes() || !given->isfinite().all().item<bool>()) continue;
    const at::Tensor values = given->to(gradient.device(), gradient.scalar_type());
    if (gradient.is_sparse()) {
      parameters[name].mutable_grad() = values.sparse_mask(gradient.coalesce());
    } else {
      gradient.variable_data().copy_(values);
    }
  }
}

void StepWatch::add_output(const std::string& name, const at::Tensor& value) {
  const Unintercepted unseen;
  outputs_[name].push_back(at::atleast_1d(value.detach()).to(at::kCPU, value.scalar_type(), false, /*copy=*/true));
}

LedStep StepWatch::close() {
  stop();
  own_noise_ = draws_.has_own_noise();
  own_.aside.merge(draws_.for_followers(), "drawn/");
  Tensors& record = own_.record;
  record.merge(draws_.record());
  for (const auto& [name, parts] : outputs_) record.set("output/" + name, at::cat(parts));
  if (loss_) record.set("loss", at::scalar_tensor(*loss_, at::kDouble));
  if (const auto norm = clipping_.norm()) record.set("grad_norm", at::scalar_tensor(*norm, at::kDouble));
  record.set("lr", at::tensor(rates_));
  if (cuts_) record.merge(cuts_->kept());
  return own_;
}

}  // namespace lockstep
