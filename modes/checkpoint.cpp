#include "modes/checkpoint.hpp"

#include <torch/autograd.h>

#include "harness/torch/train/registry.hpp"
#include "harness/torch/train/stock_draws.hpp"
#include "modes/saved_capsule.hpp"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

using Recomputation = SavedCapsule<std::function<at::Tensor(const at::Tensor&)>>;

/// Stands in the graph for a region that ran without one.
class Recompute : public torch::autograd::Function<Recompute> {
 public:
  /// `anchor` needs a gradient, so that the weights get theirs even where `x` needs none.
  static at::Tensor forward(AutogradContext* node, const at::Tensor& x, const at::Tensor& /*anchor*/, Loop* loop,
                            const Context::Region* region, Context* context) {
    const Context before = *context;
    at::Tensor y = (*region)(x, *context);
    const auto again = [loop, region = *region,
                        rewound = loop->part<Checkpoint>().rewind(before, *context)](const at::Tensor& input) {
      Context own = rewound;
      at::Tensor output;
      loop->compute([&] {
        const KeyedDraws keyed(loop->config, own);
        output = region(input, own);
      });
      return output;
    };
    node->save_for_backward({x});
    Recomputation::leave(node, again);
    return y;
  }

  static variable_list backward(AutogradContext* node, const variable_list& incoming) {
    const at::Tensor saved = node->get_saved_variables()[0];
    const at::Tensor x = saved.detach().requires_grad_(saved.requires_grad());
    const at::AutoGradMode with_grad(true);
    Recomputation::of(node)(x).backward(incoming[0]);
    return {x.grad(), {}, {}, {}, {}};
  }
};

void install_checkpoint(Loop& loop) {
  loop.part<Checkpoint>();  // made now, since replicas' threads look it up
  loop.overrides.region = [&loop](const at::Tensor& x, const Context::Region& region, Context& context) {
    return Recompute::apply(x, at::empty({0}).requires_grad_(), &loop, &region, &context);
  };
  // A recomputation would move the running statistics a second time.
  loop.backward_pass.wrap([](const auto& backward_pass, const MicroBatch& micro_batch, const Pass& pass) {
    const Tensors buffers = copy_of(micro_batch.model->buffers);
    backward_pass(micro_batch, pass);
    // Past autograd's count of versions, since another micro-batch may have saved them.
    assign(micro_batch.model->buffers.map([](const at::Tensor& buffer) { return buffer.variable_data(); }), buffers);
  });
}

SkipReason needs_of_checkpoint(const TrainingConfig& config) {
  if (config.scenario.has.inner_backward) return "its forward pass calls autograd, which is off inside a region";
  if (!config.scenario.has.regions) return "it marks no regions (has.regions)";
  if (config.has(Feature::StacksMembers)) return "vmap does not allow the custom autograd function that recomputes";
  return std::nullopt;
}

const bool kHasCheckpoint = add_mode({.name = "checkpoint",
                                      .features = {Feature::RecomputesRegions},
                                      .needs = needs_of_checkpoint,
                                      .install = install_checkpoint});

}  // namespace
}  // namespace lockstep
