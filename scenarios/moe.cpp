// A mixture of experts with top-2 routing, and the balancing loss of Fedus and others (2022) taken for each sequence.
#include <lockstep/lockstep.hpp>

namespace lockstep {
namespace {

constexpr std::int64_t kExperts = 4;
constexpr std::int64_t kChosen = 2;
constexpr std::int64_t kTokens = 8;

struct ExpertLayer : torch::nn::Module {
  explicit ExpertLayer(std::int64_t width)
      : norm(register_module("norm", torch::nn::LayerNorm(std::vector{width}))),
        router(register_module("router", torch::nn::Linear(torch::nn::LinearOptions(width, kExperts).bias(false)))) {
    for (std::int64_t expert = 0; expert < kExperts; ++expert) {
      experts->push_back(torch::nn::Sequential(torch::nn::Linear(width, 2 * width), torch::nn::GELU(),
                                               torch::nn::Linear(2 * width, width)));
    }
  }

  /// A region has one input and one result, so the last feature of `x` carries the balancing loss so far.
  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor features = x.slice(2, 0, -1);
    const at::Tensor tokens = norm(features).flatten(0, 1);
    const at::Tensor shares = router(tokens).softmax(1, x.scalar_type());
    const auto [gates, chosen] = shares.topk(kChosen, 1);
    at::Tensor mixed = at::zeros_like(tokens, x.scalar_type());
    for (std::int64_t expert = 0; expert < kExperts; ++expert) {
      const std::vector<at::Tensor> places = at::where(chosen == expert);
      const at::Tensor result =
          experts[expert]->as<torch::nn::Sequential>()->forward(tokens.index_select(0, places[0]));
      mixed = mixed.index_add(0, places[0], result * gates.index({places[0], places[1]}).unsqueeze(1));
    }
    const at::Tensor load = at::zeros_like(shares).scatter(1, chosen, 1).view({-1, kTokens, kExperts}).mean(1, true);
    const at::Tensor balance = (load * shares.view({-1, kTokens, kExperts})).sum(2, true);
    return x + at::cat({mixed.view_as(features), balance}, 2);
  }

  torch::nn::LayerNorm norm;
  torch::nn::Linear router;
  torch::nn::ModuleList experts = register_module("experts", torch::nn::ModuleList());
};

struct Mixture : torch::nn::Module {
  explicit Mixture(std::int64_t width) : input(register_module("input", torch::nn::Linear(kTokens, width))) {
    for (const char* name : {"first", "second"})
      layers.push_back(register_module(name, std::make_shared<ExpertLayer>(width)));
    head = register_module("head", torch::nn::Linear(width, kTokens));
  }

  torch::nn::Linear input;
  std::vector<std::shared_ptr<ExpertLayer>> layers;
  torch::nn::Linear head{nullptr};
};

Loss mixture_loss(Mixture& model, const Batch& batch, Context& context) {
  at::Tensor x = at::constant_pad_nd(model.input(batch["x"]).to(context.dtype()), {0, 1});
  for (const auto& layer : model.layers)
    x = context.region(x, [layer](const at::Tensor& input, Context&) { return layer->forward(input); });
  const at::Tensor y = context.linear(x.slice(2, 0, -1), model.head->weight, model.head->bias);
  return {(y - (2 * batch["x"]).sin()).square().mean({1, 2}) + 0.01 * x.select(2, -1).mean(1), {{"y", y}}};
}

Scenario<Mixture> moe(Size size) {
  const MakeOptimizer rmsprop = [](const Tensors& parameters) {
    return std::make_shared<torch::optim::RMSprop>(parameters.values(),
                                                   torch::optim::RMSpropOptions(3e-3).momentum(0.5));
  };
  return {
      .model = [size] { return std::make_shared<Mixture>(size == Size::Full ? 512 : 16); },
      .batch = [](Draw& draw) { return Batch{{"x", draw.normal({kTokens, kTokens})}}; },
      .loss = mixture_loss,
      .recipe = {.clip_norm = 1, .make_optimizer = rmsprop},
      .has = {.regions = true, .linear = true},
  };
}

const bool kHasMoe = register_scenario("moe", moe);

}  // namespace
}  // namespace lockstep
