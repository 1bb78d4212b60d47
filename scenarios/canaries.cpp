// Tiny trainings on edges where releases of PyTorch move, or where a mode is easily wrong. Each runs in a mode or two
// by default, and in any other by name.

#include <torch/nn.h>

#include <lockstep/scenario.hpp>

namespace lockstep {
namespace {

namespace nn = torch::nn;

constexpr std::int64_t kWidth = 16;

struct TwoLayers : nn::Module {
  nn::Linear first = register_module("first", nn::Linear(kWidth, kWidth));
  nn::Linear last = register_module("last", nn::Linear(kWidth, kWidth));
};

using Between = at::Tensor (*)(const at::Tensor& hidden, Context& context);

/// A regression through two dense layers, with the edge between them.
Scenario<TwoLayers> canary(Between between, std::vector<std::string> modes) {
  return {
      .model = [] { return std::make_shared<TwoLayers>(); },
      .batch = [](Draw& draw) { return Batch{{"x", draw.normal({kWidth})}}; },
      .loss =
          [between](TwoLayers& model, const Batch& batch, Context& context) {
            const at::Tensor y = model.last(between(model.first(batch["x"]), context));
            return Loss{(y - batch["x"]).square().mean(1), {{"y", y}}};
          },
      .recipe = {.optimizer = Sgd{.lr = 0.5, .momentum = 0.9}},
      .defaults = {.modes = std::move(modes)},
  };
}

at::Tensor smooth(const at::Tensor& hidden, Context& /*context*/) { return hidden.tanh(); }

Scenario<TwoLayers> bf16_sgd(Size /*size*/) {
  Scenario<TwoLayers> scenario = canary(smooth, {"fused-optimizer"});
  scenario.defaults.dtype = at::kBFloat16;
  return scenario;
}

Scenario<TwoLayers> bf16_adam(Size size) {
  Scenario<TwoLayers> scenario = bf16_sgd(size);
  scenario.recipe.optimizer = Adam{.lr = 0.02, .weight_decay = 0.1, .decoupled = true};
  return scenario;
}

/// LibTorch's own dropout, on a sequence that comes before the samples, as in nn::Transformer.
Scenario<TwoLayers> stock_dropout(Size /*size*/) {
  Scenario<TwoLayers> scenario = canary(
      [](const at::Tensor& hidden, Context& context) {
        return context.region(hidden, [](const at::Tensor& x, Context& inner) {
          return at::dropout(x.tanh().unflatten(1, {4, -1}).transpose(0, 1), 0.25, inner.training())
              .transpose(0, 1)
              .flatten(1);
        });
      },
      {"checkpoint", "data-parallel", "ddp"});
  scenario.has = {.noise = true, .regions = true};
  return scenario;
}

/// Whole numbers, with the gradient passed straight through. They land exactly on bounds, and on each other.
at::Tensor quantised(const at::Tensor& x) { return x.detach().round() + (x - x.detach()); }

Scenario<TwoLayers> clamp(Size /*size*/) {
  return canary([](const at::Tensor& hidden, Context&) { return quantised(hidden).clamp(-1, 1); }, {"fused-optimizer"});
}

Scenario<TwoLayers> tied_maxima(Size /*size*/) {
  const Between maxima = [](const at::Tensor& hidden, Context&) {
    const at::Tensor fours = quantised(hidden).unflatten(1, {4, 4});
    return at::cat({fours.amax(2), std::get<0>(fours.max(2)), at::max_pool1d(fours, 4).squeeze(2),
                    at::maximum(fours.select(2, 0), fours.select(2, 1))},
                   1);
  };
  return canary(maxima, {"fused-optimizer"});
}

/// The first query may attend to nothing.
Scenario<TwoLayers> masked_rows(Size /*size*/) {
  const Between attend = [](const at::Tensor& hidden, Context&) {
    const at::Tensor x = hidden.tanh().unflatten(1, {1, 4, 4});
    return at::scaled_dot_product_attention(x, x, x, at::ones({4, 4}, x.options().dtype(at::kBool)).tril(-1))
        .flatten(1);
  };
  return canary(attend, {"fused-optimizer"});
}

/// Each feature attends to 256 fixed values, which is too many for a running sum in 16 bits.
Scenario<TwoLayers> long_softmax(Size /*size*/) {
  const Between attend = [](const at::Tensor& hidden, Context&) {
    const at::Tensor values = at::linspace(-1, 1, 256, hidden.options());
    return ((hidden.unsqueeze(2) * values).softmax(2) * values).sum(2);
  };
  return canary(attend, {"amp-bf16"});
}

const bool kHasCanaries =
    register_scenario("canary-long-softmax", long_softmax) && register_scenario("canary-clamp", clamp) &&
    register_scenario("canary-tied-maxima", tied_maxima) && register_scenario("canary-masked-rows", masked_rows) &&
    register_scenario("canary-bf16-sgd", bf16_sgd) && register_scenario("canary-bf16-adam", bf16_adam) &&
    register_scenario("canary-stock-dropout", stock_dropout);

}  // namespace
}  // namespace lockstep
