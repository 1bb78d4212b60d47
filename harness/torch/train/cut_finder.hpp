#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "harness/torch/train/model.hpp"

namespace lockstep {

/// One micro-batch on its way through the model. A leader keeps the tensors at its cuts, and a follower swaps them.
/// Calls come from the thread of the forward pass and from autograd's, though never at once.
class CutVisitor {
 public:
  CutVisitor() = default;
  CutVisitor(const CutVisitor&) = delete;
  CutVisitor& operator=(const CutVisitor&) = delete;
  virtual ~CutVisitor() = default;

  /// `values` is a float32 copy, without any loss scale. Under vmap, `stacked`, it has a row for each
  /// member. Returns what the pass is to go on with, or an undefined tensor for its own.
  virtual at::Tensor visit(const std::string& name, const at::Tensor& values, bool stacked) = 0;
  /// An operator of the forward pass that takes floating-point numbers.
  virtual void called(std::string_view /*name*/) {}
  /// A follower must not write to a tensor that the pass has not made itself.
  [[nodiscard]] virtual bool writes() const { return false; }
  /// Whether small `values` may stay on their device, so that nothing waits for that. Otherwise all are on the host.
  [[nodiscard]] virtual bool takes_any_device() const { return false; }
};

/// Under vmap, the tensor behind a batched one, and the axis of its members.
using Unbatch = std::function<std::optional<std::pair<at::Tensor, std::int64_t>>(const at::Tensor&)>;

/// Finds the cuts of a step: the operator calls that take a parameter together with an activation. It needs no hooks on
/// modules, which LibTorch lacks. A tensor that is computed from parameters alone counts as those parameters.
class CutFinder {
 public:
  explicit CutFinder(Unbatch unbatch = nullptr) : unbatch_(std::move(unbatch)) {}

  struct Pass;

  /// Around one forward pass of this copy of the model. It returns the loss, whose gradient tells the loss scale.
  std::shared_ptr<Pass> forward(const Model& model, std::shared_ptr<CutVisitor> visitor,
                                const std::function<at::Tensor()>& pass);
  /// Before that pass's backward pass, where other forward passes have come between the two.
  void return_to(const Model& model, const std::shared_ptr<Pass>& pass);
  /// For a loop that does not say where its passes begin. While the result lives, all that this thread computes with a
  /// graph counts as one pass.
  std::shared_ptr<void> watch_from_now(const Model& model, std::shared_ptr<CutVisitor> visitor);
  /// Within `forward`: the visitor will also get the norm of what this pass adds to each gradient. Stacks have a row
  /// for each member.
  void watch_partial_sums(const Tensors& parameters, bool stacks);
  /// Around the model's own code, in such a pass or in a recomputation of a part of it.
  void watch(const std::function<void()>& work);
  /// Within `watch`: a mode's own way to apply a dense layer, which then counts as one operator.
  static at::Tensor as_dense_layer(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                                   const std::function<at::Tensor()>& apply);

 private:
  class Watch;

  /// A parameter, or with no name a buffer.
  struct Owner {
    std::size_t order = 0;
    std::string name;
    std::shared_ptr<Pass> pass;
  };

  [[nodiscard]] const Owner* owner_of(const at::Tensor& tensor);

  void claim(const Model& model, const std::shared_ptr<Pass>& pass);

  Unbatch unbatch_;
  std::mutex mutex_;
  std::unordered_map<const c10::TensorImpl*, Owner> owners_;
  /// For each parameter that has a hook, the pass that it reports to.
  std::unordered_map<const c10::TensorImpl*, std::shared_ptr<std::weak_ptr<Pass>>> hooked_;
};

}  // namespace lockstep
