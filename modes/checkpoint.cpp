#include "modes/checkpoint.hpp"

#include <torch/autograd.h>

#include "harness/train/registry.hpp"
#include "harness/train/stock_draws.hpp"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Recomputation : torch::CustomClassHolder {
  explicit Recomputation(std::function<at::Tensor(const at::Tensor&)> again) : run(std::move(again)) {}
  std::function<at::Tensor(const at::Tensor&)> run;
};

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
        const KeyedDraws keyed(loop->job, own);
        output = region(input, own);
      });
      return output;
    };
    node->save_for_backward({x});
    node->saved_data["again"] = c10::IValue::make_capsule(c10::make_intrusive<Recomputation>(again));
    return y;
  }

  static variable_list backward(AutogradContext* node, const variable_list& incoming) {
    const at::Tensor saved = node->get_saved_variables()[0];
    const at::Tensor x = saved.detach().requires_grad_(saved.requires_grad());
    const at::AutoGradMode with_grad(true);
    c10::static_intrusive_pointer_cast<Recomputation>(node->saved_data["again"].toCapsule())
        ->run(x)
        .backward(incoming[0]);
    return {x.grad(), {}, {}, {}, {}};
  }
};

void install(Loop& loop) {
  loop.part<Checkpoint>();  // made now, since replicas' threads look it up
  loop.means.region = [&loop](const at::Tensor& x, const Context::Region& region, Context& context) {
    return Recompute::apply(x, at::empty({0}).requires_grad_(), &loop, &region, &context);
  };
  // A recomputation would move the running statistics a second time.
  loop.differentiate = [&loop](const Piece& piece) {
    Pass pass = loop.forward(piece);
    const Tensors buffers = copy_of(piece.model->buffers);
    loop.backward(pass.loss);
    assign(piece.model->buffers, buffers);
    return pass;
  };
}

Objection needs(const Job& job) {
  if (job.scenario.has.inner_backward) return "its forward pass calls autograd, which is off inside a region";
  if (!job.scenario.has.regions) return "it marks no regions";
  if (job.uses("vmap")) return "vmap does not allow the custom autograd function that recomputes";
  return std::nullopt;
}

const bool kRegistered = register_mode({.name = "checkpoint", .needs = needs, .install = install});

}  // namespace
}  // namespace lockstep
